// All the workgroup memory of `attention_cooperative.wgsl`. The choice of a tile measures this file alone, so it
// depends only on the tile's settings.

// Metal's fragments take only pointers to scalars, and transposing moves pairs.
alias Unit = {{ "f16" if UNIT == 1 else "vec%d<f16>" | format(UNIT) }};

const ROWS = BANDS * SIDE;
// A plane is one tensor's part of an array: 0 for the scores' side, and 1 for the values' side if the pass needs it.
const OWN_PLANES = select(2u, 1u, FORWARD);
const SUM_PLANES = select(1u, 2u, OF_KEYS);
// The columns of `products` that are one subgroup's.
const CHUNK = OWN_PLANES * BLOCK;
const SUM_UNIT = select(4u, 1u, UNIT == 1u);
const PRODUCT_PITCH = (SPLIT * CHUNK + PRODUCT_PAD) / SUM_UNIT;
const FACTOR_PITCH = (SUM_PLANES * BLOCK + 8u) / UNIT;

// The rows that are scored and those that are mixed (summed with weights) have separate arrays, so that one can be
// replaced while the other is in use.
const APART = FORWARD || TRANSPOSES;
// Lines are padded by 16 bytes, to avoid bank conflicts.
const SCORED_PITCH = (WIDTH + 8u) / UNIT;
const SCORED_LEN = OWN_PLANES * BLOCK * SCORED_PITCH;
const MIXED_PITCH = select(SCORED_PITCH, FACTOR_PITCH, TRANSPOSES);
const MIXED_LEN = select(0u, select(BLOCK, WIDTH, TRANSPOSES) * MIXED_PITCH, APART);

var<workgroup> products: array<{{ "f32" if UNIT == 1 else "vec4f" }}, ROWS * PRODUCT_PITCH>;
var<workgroup> factors: array<Unit, ROWS * FACTOR_PITCH>;
var<workgroup> staged: array<Unit, max(SCORED_LEN + MIXED_LEN, ROWS * SCORED_PITCH)>;
# if OF_KEYS
var<workgroup> staged_summaries: array<vec4u, BLOCK>;
# endif
// What invocations tell each other: a step in which a level moved, an overflow, or a peak. Fragments need arrays that
// are aligned to 16 bytes wherever a driver puts this, so it has four elements and uses them all.
var<workgroup> notices: array<atomic<u32>, 4>;

// All the workgroup memory of `attention_plain.wgsl` and `attention_bias.wgsl`. The choice of a tile measures this file
// alone, so it depends only on the tile's settings.

const THREADS = ACROSS * DOWN;
const ROWS = 4u * DOWN;
const BLOCK = 4u * ACROSS;

// Sizes are in quads (vec4s). The pitch is odd, to avoid bank conflicts.
const DEPTH = 4u;
const PITCH = DEPTH + 1u;
const STAGE = (ROWS + BLOCK) * PITCH;

var<workgroup> stage: array<vec4f, STAGE>;
var<workgroup> exchange: array<vec4f, THREADS>;
var<workgroup> weights: array<vec4f, BLOCK * (DOWN + 1u)>;
// Whether an edge has staged a number that is not finite, which a weight of 0 must then skip.
var<workgroup> tainted: atomic<u32>;

// The first `keep` items of each run of a row, in order. A workgroup reads its run once, and holds the items that might
// be among those. When it holds too many it sorts them and drops all but `keep`, the last of which is then a threshold
// (the *bar*) that rejects most of the rest of the run. The atomic only hands out room: the sort undoes whatever order
// that gave.

const ROUND = ROOM / 2u;

var<workgroup> held: array<Item, ROOM>;
var<workgroup> filled: atomic<u32>;

// Metal has dropped the barrier between one invocation's plain write and the others' reads. So the count is atomic,
// every invocation stores it, and only a compiler that insists, a browser's or FXC, is told that it is uniform.
fn agreed_count() -> u32 {
    # if CHECKS_UNIFORMITY
    return workgroupUniformLoad(&filled);
    # else
    workgroupBarrier();
    let count = atomicLoad(&filled);
    workgroupBarrier();
    return count;
    # endif
}

// A bitonic network over the first `count` items, with NOTHING after them up to a power of two.
fn sort_held(count: u32, local: u32) {
    let size = 2u << firstLeadingBit(max(count, 2u) - 1u);
    for (var at = count + local; at < size; at += THREADS) {
        held[at] = NOTHING;
    }
    workgroupBarrier();
    for (var width = 2u; width <= size; width *= 2u) {
        for (var gap = width / 2u; gap > 0u; gap /= 2u) {
            for (var pair = local; pair < size / 2u; pair += THREADS) {
                let low = 2u * pair - (pair & (gap - 1u));
                let a = held[low];
                let b = held[low + gap];
                if precedes(b, a) == ((low & width) == 0u) {
                    held[low] = b;
                    held[low + gap] = a;
                }
            }
            workgroupBarrier();
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    if group_index(id) >= params.groups { return; }
    let runs = params.groups / params.rows;
    let row = group_index(id) / runs;
    let run = group_index(id) % runs;
    let end = min((run + 1u) * params.run, params.len);

    var bar = NOTHING;
    var count = 0u;
    atomicStore(&filled, 0u);
    workgroupBarrier();
    for (var start = run * params.run; start < end; start += ROUND) {
        for (var turn = 0u; turn < ROUND / THREADS; turn++) {
            let at = start + turn * THREADS + local;
            let item = load(row, min(at, end - 1u));
            if (at < end) & precedes(item, bar) { held[atomicAdd(&filled, 1u)] = item; }
        }
        count = agreed_count();
        // Until there is a bar, an early sort of few items saves a later one of many.
        let is_crowded = count > ROUND || (start == run * params.run && count >= 2u * params.keep);
        if is_crowded || start + ROUND >= end {
            sort_held(count, local);
            if count >= params.keep {
                count = params.keep;
                bar = held[count - 1u];
            }
            atomicStore(&filled, count);
            workgroupBarrier();
        }
    }
    for (var at = local; at < params.keep; at += THREADS) {
        store(row, run * params.keep + at, select(NOTHING, held[at], at < count));
    }
}

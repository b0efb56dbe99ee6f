// The sums for each channel of batch normalisation, in two dispatches each way. An `Item` is one channel, or four
// neighbours. A workgroup takes `lanes` items of each position in one part of the positions, and its other
// invocations walk that part side by side. The first dispatch stores each part's sums, and the second joins them.
//
// Forwards, the sums are a mean and the squared deviations from it, merged by Chan's algorithm so that nothing cancels.
// The second dispatch gives the batch's statistics and updates the running ones. Backwards, the sums are those of dy
// and of dy times the normalised input. The second dispatch gives all the gradients.

struct Sums { count: f32, first: Item, second: Item }

// An invocation's item, and its positions: from `start` to `end`, `walkers` apart.
struct Place { item: u32, part: u32, walker: u32, walkers: u32, start: u32, end: u32 }

// The rows of `statistics`.
const MEAN = 0u;
const SCALE = 1u;
const EARLIER_MEAN = 2u;
const EARLIER_VARIANCE = 3u;

var<workgroup> board: array<Sums, THREADS>;

fn joined(a: Sums, b: Sums) -> Sums {
    let count = a.count + b.count;
    if BACKWARD { return Sums(count, a.first + b.first, a.second + b.second); }
    let gap = b.first - a.first;
    let shift = gap * (b.count / max(count, 1.0));
    return Sums(count, a.first + shift, a.second + b.second + shift * (gap * a.count));
}

// The sums of all the walkers of this invocation's lane.
fn gathered(own: Sums, local: u32) -> Sums {
    board[local] = own;
    for (var reach = THREADS / 2u; reach >= params.lanes; reach /= 2u) {
        workgroupBarrier();
        if local < reach { board[local] = joined(board[local], board[local + reach]); }
    }
    workgroupBarrier();
    return board[local % params.lanes];
}

fn place_of(group: u32, local: u32) -> Place {
    let blocks = (params.items + params.lanes - 1u) / params.lanes;
    let part = group / blocks;
    let walker = local / params.lanes;
    let start = part * params.part_len;
    let item = group % blocks * params.lanes + local % params.lanes;
    return Place(item, part, walker, THREADS / params.lanes, start + walker, min(start + params.part_len, params.positions));
}

// Memory is [outer, items, inner], and a position counts through outer and inner.
fn index_of(position: u32, item: u32) -> u32 {
    if INTERLEAVED { return position * params.items + item; }
    return (position / params.inner * params.items + item) * params.inner + position % params.inner;
}
# if BACKWARD or not SECOND

fn input(at: u32) -> Item { return read_x(params.x_start / PACK + at); }
# endif
# if BACKWARD

fn slope(at: u32) -> Item { return read_dy(params.dy_start / PACK + at); }

fn statistic(row: u32, item: u32) -> Item { return statistics[row * params.items + item]; }
# endif

# if SECOND
fn own_sums(place: Place) -> Sums {
    var sums = Sums();
    for (var part = place.walker; part * params.part_len < params.positions; part += place.walkers) {
        let count = f32(min(params.part_len, params.positions - part * params.part_len));
        let at = 2u * part * params.items + place.item;
        sums = joined(sums, Sums(count, parts[at], parts[at + params.items]));
    }
    return sums;
}
# elif BACKWARD
fn own_sums(place: Place) -> Sums {
    let mean = statistic(MEAN, place.item);
    let scale = statistic(SCALE, place.item);
    var sums = Sums();
    for (var position = place.start; position < place.end; position += place.walkers) {
        let at = index_of(position, place.item);
        sums.first += slope(at);
        sums.second += slope(at) * ((input(at) - mean) * scale);
    }
    return sums;
}
# else
fn own_sums(place: Place) -> Sums {
    var sums = Sums();
    for (var position = place.start; position < place.end; position += place.walkers) {
        sums = joined(sums, Sums(1.0, input(index_of(position, place.item)), Item(0)));
    }
    return sums;
}
# endif

# if not SECOND
fn finish(place: Place, sums: Sums) {
    if place.walker > 0u { return; }
    parts[2u * place.part * params.items + place.item] = sums.first;
    parts[(2u * place.part + 1u) * params.items + place.item] = sums.second;
}
# elif BACKWARD
fn finish(place: Place, sums: Sums) {
    if place.part == 0u && place.walker == 0u {
        by_bias[place.item] = sums.first;
        by_weight[place.item] = sums.second;
    }
    let mean = statistic(MEAN, place.item);
    let scale = statistic(SCALE, place.item);
    let gain = scale * weight[place.item];
    let shift = sums.first / f32(params.positions);
    let stretch = sums.second / f32(params.positions);
    for (var position = place.start; position < place.end; position += place.walkers) {
        let at = index_of(position, place.item);
        write_by_x(at, (slope(at) - shift - (input(at) - mean) * scale * stretch) * gain);
    }
}
# else
fn finish(place: Place, sums: Sums) {
    if place.walker > 0u { return; }
    let item = place.item;
    statistics[MEAN * params.items + item] = sums.first;
    statistics[SCALE * params.items + item] = 1.0 / sqrt(sums.second / f32(params.positions) + params.epsilon);
    statistics[EARLIER_MEAN * params.items + item] = running_mean[item];
    statistics[EARLIER_VARIANCE * params.items + item] = running_variance[item];
    let unbiased = sums.second / f32(params.positions - 1u);
    running_mean[item] = running_mean[item] * params.memory + sums.first * params.momentum;
    running_variance[item] = running_variance[item] * params.memory + unbiased * params.momentum;
    if item == 0u {
        earlier_batches[0] = batches[0];
        batches[0] += 1;
    }
}
# endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    let place = place_of(group_index(id), local);
    let has_work = group_index(id) < params.groups && place.item < params.items;
    var own = Sums();
    if has_work { own = own_sums(place); }
    let sums = gathered(own, local);
    if has_work { finish(place, sums); }
}

// A matmul of a few rows of `x` with a slab's rows, which dequantises each weight once for `BATCH` of them.
// A team of `TEAM` invocations shares `ROWS` rows of the slab, and each member takes every `TEAM`th run of those.
//
// If it is GROUPED, the slab is a stack of matrices, and each input meets only the one that `indices` picks.

# include "slab.wgsl"

# set batch = range(BATCH)
# macro load(input)
        # for quad in range(8)
        let x_{{ input }}_{{ quad }} = read_x(input_{{ input }} + column * 8u + {{ quad }}u);
        # endfor
        # for half in range(2) if SCALES_SUMS
        let total_{{ input }}_{{ half }} = dot(vec4(1.0), {% for quad in range(4 * half, 4 * half + 4) %}x_{{ input }}_{{ quad }}{{ " + " if not loop.last }}{% endfor %});
        # endfor
# endmacro
var<workgroup> partials: array<vec4<f32>, THREADS * BATCH>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) local: u32) {
    # if TABLE
    fill_table(local);
    # endif
    let group = group_index(id);
    if group >= params.groups { return; }
    let first_row = (group / params.batches * (THREADS / TEAM) + local / TEAM) * ROWS;
    let first_input = group % params.batches * BATCH;
    // Spare places repeat the last row, and are not stored.
    var rows = min(first_row + vec4(0u, 1u, 2u, 3u), vec4(params.height - 1u));
    # if GROUPED
    let matrix = u32(indices[params.indices_start + first_input]) - params.first_matrix;
    let is_in_slab = matrix < params.rows / params.height;
    rows += select(0u, matrix, is_in_slab) * params.height;
    # endif
    let origins = rows * params.row_runs;
    # for input in batch
    let input_{{ input }} = params.x_start / 4u + min(first_input + {{ input }}u, params.inputs - 1u){{ " / params.repeats" if GROUPED }} * params.row_runs * 8u;
    var sums_{{ input }} = vec4(0.0);
    # endfor

    for (var column = local % TEAM; column < params.row_runs; column += TEAM) {
        // With one row, each input is loaded just before its use, to spare registers.
        # for input in batch if ROWS > 1
{{ load(input) }}
        # endfor
        # for row in range(ROWS)
        {
            let run = origins[{{ row }}] + column;
            # if LOW == 1
            let low_0 = vec4(word_at(run), 0u, 0u, 0u);
            # elif LOW == 2
            let low_0 = vec4(pair_at(run), 0u, 0u);
            # endif
            # for pack in range(LOW // 4)
            let low_{{ pack }} = pack_at(run * (LOW / 4u) + {{ pack }}u);
            # endfor
            # for word in range(HIGH)
            let high_{{ word }} = word_at(params.high + run * HIGH + {{ word }}u);
            # endfor
            # if not FLOAT
            let scales = scale_words(run);
            let line = line_of(scales, run);
            # endif
            # for quad in range(8)
            #   if LOW == 32
            let w_{{ quad }} = bitcast<vec4<f32>>(low_{{ quad }});
            #   elif FLOAT
            let w_{{ quad }} = floats_of(low_{{ quad // 2 }}.{{ "zwzw" if quad % 2 else "xyxy" }});
            #   else
            #     set word = quad * LOW // 8 if ENTRY_QUADS else quad % LOW
            let words_{{ quad }} = vec2(low_{{ word // 4 }}[{{ word % 4 }}], {{ "high_" ~ quad % HIGH if HIGH else "0u" }});
            let levels_{{ quad }} = levels_of(words_{{ quad }}, scales, run, {{ quad }}u);
            let w_{{ quad }} = {{ "levels_" ~ quad if SCALES_SUMS else "weights_of(levels_" ~ quad ~ ", line.x, 0.0)" }};
            #   endif
            # endfor
            # for input in batch
            #   if ROWS == 1
{{ load(input) }}
            #   endif
            #   for half in range(2)
            {
                var sum = 0.0;
                # for quad in range(4 * half, 4 * half + 4)
                #   for part in "xyzw"
                sum += w_{{ quad }}.{{ part }} * x_{{ input }}_{{ quad }}.{{ part }};
                #   endfor
                # endfor
                # if SCALES_SUMS
                let scale = line[{{ half }}];
                sum = scale * sum - (scale * f32(BIAS) + line[{{ 2 + half }}]) * total_{{ input }}_{{ half }};
                # endif
                sums_{{ input }}[{{ row }}] += sum;
            }
            #   endfor
            # endfor
        }
        # endfor
    }

    # if TEAM > 1
    #   for input in batch
    partials[{{ input }}u * THREADS + local] = sums_{{ input }};
    #   endfor
    for (var reach = TEAM / 2u; reach > 0u; reach /= 2u) {
        workgroupBarrier();
        if local % TEAM < reach {
            # for input in batch
            sums_{{ input }} += partials[{{ input }}u * THREADS + local + reach];
            partials[{{ input }}u * THREADS + local] = sums_{{ input }};
            # endfor
        }
    }
    if local % TEAM > 0u { return; }
    # endif
    # for input in batch
    #   for row in range(ROWS)
    if first_input + {{ input }}u < params.inputs && first_row + {{ row }}u < params.height{{ " && is_in_slab" if GROUPED }} {
        result[params.result_start + (first_input + {{ input }}u) * params.height + first_row + {{ row }}u] = sums_{{ input }}[{{ row }}];
    }
    #   endfor
    # endfor
}

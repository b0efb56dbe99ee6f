//! The tiles of real cards, forced on this adapter: products and convolutions against f64 loops.

use tilegrad::AdapterClass::{self, Apple, Browser, Nvidia};
use tilegrad::{ConvOptions, DType, Device, DeviceOptions, Result, Tensor, Tiling, eval};

use crate::array::Array;
use crate::devices::{growth, open, with_policy};

const KINDS: [(AdapterClass, DType); 4] =
    [(Nvidia, DType::F32), (Nvidia, DType::F16), (Apple, DType::F16), (Browser, DType::F16)];

/// Quarters from -1 to 1, whose products and sums are exact in f32.
fn quarters(seed: u64, shape: &[usize]) -> Array {
    let noise = Array::random(seed as _, shape);
    Array::from_fn(shape, |at| (4.0 * noise.at(at)).round().clamp(-4.0, 4.0) / 4.0)
}

fn stored(x: &Array, dtype: DType, device: &Device) -> Result<Tensor> {
    // A constrained device has no f16.
    let tensor = x.on(device).cast(dtype)?;
    tensor.eval().map(|()| tensor)
}

fn has_tensor_cores(device: &Device) -> bool {
    device.adapter().unwrap().features.iter().any(|feature| feature == "cooperative matrices")
}

fn check_product(device: &Device, dtype: DType, [m, k, n]: [usize; 3], [ta, tb]: [bool; 2]) -> Result<()> {
    let a = quarters(1, &[2, m, k]);
    let b = quarters(2, &[2, k, n]);
    let bias = quarters(3, &[n]);
    let transposed = |x: &Array, turn: bool| stored(&if turn { x.t() } else { x.clone() }, dtype, device);
    let product = transposed(&a, ta)?.matmul_transposed(&transposed(&b, tb)?, ta, tb)?;
    let got = product.cast(DType::F32)?.add(bias.on(device))?;
    drop(product);
    let sums = a.matmul(&b);
    let want = Array::from_fn(&sums.shape, |at| sums.at(at) + bias.at(&at[2..]));
    want.assert_matches(&got, 1e-7, format!("{m}x{k}x{n} of {dtype}, transposed {ta} {tb}"));
    Ok(())
}

#[test]
fn products_in_all_transposes_of_aligned_and_odd_sizes_have_f32_sums() -> Result<()> {
    for (class, dtype) in KINDS {
        let device = with_policy(class);
        for transposes in [[false, false], [true, true]] {
            for sizes in [[72, 104, 40], [67, 75, 41], [3, 5, 7]] {
                check_product(&device, dtype, sizes, transposes)?;
            }
        }
        check_product(&device, dtype, [72, 104, 40], [false, true])?;
        check_product(&device, dtype, [67, 104, 40], [true, false])?;
        let on_tensor_cores = has_tensor_cores(&device) && class != Browser;
        assert!(dtype != DType::F16 || (device.counters().tensor_core_flops > 0) == on_tensor_cores, "{class}");
    }
    Ok(())
}

#[test]
fn the_largest_tiles_and_split_terms_are_right() -> Result<()> {
    for dtype in [DType::F32, DType::F16] {
        // Many small products fill the device as one large one would, and cost the reference less.
        let device = with_policy(Nvidia);
        let a = quarters(1, &[128, 40]);
        let b = quarters(2, &[40, 128]);
        let many = |x: &Array| stored(x, dtype, &device)?.broadcast_to([&[130], &x.shape[..]].concat());
        a.matmul(&b).assert_matches(&many(&a)?.matmul(&many(&b)?)?.select(0, -1)?, 1e-3, dtype);
    }
    check_product(&with_policy(Nvidia), DType::F32, [16, 4200, 24], [false, false])?;
    check_product(&with_policy(Apple), DType::F16, [16, 600, 24], [false, false])?;
    Ok(())
}

#[test]
fn tiles_give_the_same_with_bounds_checks() -> Result<()> {
    let device = open(&DeviceOptions::new().policy(Nvidia).tiling(Tiling::Workgroup).unchecked_bounds(false));
    [DType::F32, DType::F16]
        .into_iter()
        .try_for_each(|dtype| check_product(&device, dtype, [67, 75, 41], [false, true]))
}

#[test]
fn what_lies_beside_a_view_has_no_say() -> Result<()> {
    for (class, dtype) in KINDS.into_iter().take(2) {
        let device = with_policy(class);
        let x = quarters(1, &[21, 35]);
        let framed = stored(&x, dtype, &device)?.pad(&[[1, 2], [3, 1]], f64::NAN)?;
        framed.eval()?;
        let view = framed.slice(0, 1..22)?.slice(1, 3..38)?;
        x.matmul(&x.t()).assert_matches(&view.matmul(&view.t()?)?, 1e-3, "along the terms");
        x.t().matmul(&x).assert_matches(&view.t()?.matmul(&view)?, 1e-3, "along the sides");
        let every_other = Array::from_fn(&[21, 18], |at| x.at(&[at[0], 2 * at[1]]));
        let gathered = view.slice_step(1, .., 2)?;
        every_other.t().matmul(&x).assert_matches(&gathered.t()?.matmul(&view)?, 1e-3, "gathered");
    }
    Ok(())
}

#[test]
fn tensor_cores_are_used_unless_turned_off_and_on_a_shared_device_too() -> Result<()> {
    let options = DeviceOptions::new().policy(Nvidia);
    let own = open(&options);
    let (device, queue) = own.as_wgpu().unwrap();
    let shared = Device::from_wgpu(device.clone(), queue.clone(), &options)?;
    let without = open(&options.cooperative_matrices(false));
    for (device, wanted) in [(&own, has_tensor_cores(&own)), (&shared, has_tensor_cores(&own)), (&without, false)] {
        let check = || check_product(device, DType::F16, [72, 104, 40], [false, false]).unwrap();
        assert_eq!(growth(device, |x| x.tensor_core_flops, check), if wanted { 4 * 72 * 104 * 40 } else { 0 });
    }
    Ok(())
}

struct Case {
    input: [usize; 4],
    filters: [usize; 4],
    stride: [usize; 2],
    padding: [[usize; 2]; 2],
    dilation: [usize; 2],
}

impl Case {
    fn options(&self) -> ConvOptions {
        let options = ConvOptions::new().stride(self.stride).uneven_padding(self.padding).dilation(self.dilation);
        options.groups(self.input[1] / self.filters[1])
    }

    /// The output and the gradients by the input and the filters, from one loop over every product.
    fn plainly(&self, x: &Array, filters: &Array, dy: &Array) -> [Vec<f64>; 3] {
        let flat =
            |shape: &[usize], at: [usize; 4]| shape.iter().zip(at).fold(0, |place, (size, at)| place * size + at);
        let all = |shape: &[usize]| {
            let [a, b, c, d] = shape.try_into().unwrap();
            (0..a * b * c * d).map(move |at: usize| [at / (b * c * d), at / (c * d) % b, at / d % c, at % d])
        };
        let [mut y, mut dx, mut dw] = [dy, x, filters].map(|like| vec![0.0; like.shape.iter().product()]);
        let outputs_in_group = self.filters[0] * self.filters[1] / self.input[1];
        for out in all(&dy.shape) {
            for [_, channel, down, across] in all(&[1, self.filters[1], self.filters[2], self.filters[3]]) {
                let [row, column] = [0, 1].map(|axis| {
                    (out[axis + 2] * self.stride[axis] + [down, across][axis] * self.dilation[axis])
                        .wrapping_sub(self.padding[axis][0])
                });
                if row < self.input[2] && column < self.input[3] {
                    let source = [out[0], out[1] / outputs_in_group * self.filters[1] + channel, row, column];
                    let tap = [out[1], channel, down, across];
                    y[flat(&dy.shape, out)] += x.at(&source) * filters.at(&tap);
                    dx[flat(&x.shape, source)] += dy.at(&out) * filters.at(&tap);
                    dw[flat(&filters.shape, tap)] += dy.at(&out) * x.at(&source);
                }
            }
        }
        [y, dx, dw]
    }

    fn check(&self, dtype: DType, device: &Device) -> Result<()> {
        let x = quarters(1, &self.input);
        let filters = quarters(2, &self.filters);
        let inputs = [stored(&x, dtype, device)?.with_grad()?, stored(&filters, dtype, device)?.with_grad()?];
        let y = inputs[0].conv2d(&inputs[1], self.options())?;
        let dy = quarters(3, y.shape());
        let gradients = y.vjp(&stored(&dy, dtype, device)?, &[&inputs[0], &inputs[1]])?;
        for (got, want) in [&y, &gradients[0], &gradients[1]].into_iter().zip(self.plainly(&x, &filters, &dy)) {
            for (at, (value, want)) in got.to_vec::<f32>()?.into_iter().zip(want).enumerate() {
                let allowed = if dtype == DType::F16 { want.abs() / 1024.0 } else { 0.0 };
                let what = self.filters;
                let options = self.options();
                assert!(
                    (f64::from(value) - want).abs() <= allowed,
                    "{got:?}[{at}] is {value}, not {want}: {what:?} {options:?}"
                );
            }
        }
        Ok(())
    }
}

#[test]
fn convolutions_and_their_gradients_are_right_at_any_stride_padding_dilation_and_grouping() -> Result<()> {
    // Wide packs, single elements, groups, and depthwise with two filters for each channel.
    let channels = [(16, 24, 16), (3, 5, 3), (16, 16, 8), (5, 10, 1)];
    let windows = [
        ([3, 3], [1, 1], [[1, 1], [1, 1]], [1, 1]),
        ([3, 2], [2, 3], [[2, 0], [1, 3]], [1, 2]),
        ([1, 1], [2, 2], [[0, 0], [0, 0]], [1, 1]),
        ([2, 3], [4, 2], [[4, 1], [0, 2]], [2, 2]),
    ];
    for (class, dtype) in &KINDS[..3] {
        for (inputs, outputs, in_group) in &channels[..if *class == Nvidia { 4 } else { 1 }] {
            for ([down, across], stride, padding, dilation) in windows {
                let input = [2, *inputs, 7, 9];
                let filters = [*outputs, *in_group, down, across];
                Case { input, filters, stride, padding, dilation }.check(*dtype, &with_policy(*class))?;
            }
        }
    }
    let many_windows =
        Case { input: [3, 8, 40, 41], filters: [8, 8, 1, 2], stride: [1; 2], padding: [[0; 2]; 2], dilation: [1; 2] };
    many_windows.check(DType::F32, &with_policy(Nvidia))
}

#[test]
fn transposed_convolutions_and_second_derivatives_agree_with_the_composed_form() -> Result<()> {
    let results = |device: &Device| -> Result<Vec<Vec<f32>>> {
        let x = quarters(1, &[2, 5, 4, 3]).on(device).with_grad()?;
        let filters = quarters(2, &[5, 3, 3, 2]).on(device).with_grad()?;
        let y = x.conv_transpose2d(&filters, ConvOptions::new().stride(2).padding([1, 0]).output_padding(1))?;
        let first = y.square()?.sum(..)?.grad(&[&x, &filters])?;
        let second = (first[0].sum(..)? + first[1].sum(..))?.grad(&[&x, &filters])?;
        first.iter().chain(&second).chain([&y]).map(Tensor::to_vec).collect()
    };
    assert_eq!(results(&with_policy(Nvidia))?, results(&Device::cpu())?);
    Ok(())
}

#[test]
fn rows_held_in_registers_and_transposed_blocks_are_right() -> Result<()> {
    for device in [with_policy(Nvidia), with_policy(Browser)] {
        for width in [17, 100, 768, 1001, 5000] {
            let x = Array::random(1, &[5, width]);
            let totals: Vec<f64> = (0..5).map(|row| (0..width).map(|at| x.at(&[row, at]).exp()).sum()).collect();
            let want = Array::from_fn(&x.shape, |at| x.at(at).exp() / totals[at[0]]);
            want.assert_matches(&x.on(&device).softmax(1)?, 1e-6, format!("softmax of {width}"));
        }
        for side in [64, 1030] {
            let x = Array::random(2, &[side, side]);
            let stored = x.on(&device);
            let want = Array::from_fn(&x.shape, |at| x.at(at) + 2.0 * x.at(&[at[1], at[0]]));
            let sum = (stored.t()? * 2 + &stored)?;
            eval([&sum])?;
            want.assert_matches(&sum, 1e-6, format!("a transposed operand of {side}"));
        }
    }
    Ok(())
}

#[test]
fn a_long_inner_size_is_split() -> Result<()> {
    let device = open(&DeviceOptions::new().tiling(Tiling::Workgroup));
    let a = quarters(1, &[8, 5000]);
    let b = quarters(2, &[5000, 12]);
    a.matmul(&b).assert_matches(&a.on(&device).matmul(&b.on(&device))?, 0.0, "8x5000x12");
    assert!(device.counters().dispatches >= 2);
    Ok(())
}

#[test]
fn unchecked_bounds_change_no_result() -> Result<()> {
    let unchecked = |tiling| open(&DeviceOptions::new().tiling(tiling).unchecked_bounds(true));
    let check = |tiling| check_product(&unchecked(tiling), DType::F32, [33, 19, 35], [false; 2]);
    [Tiling::Workgroup, Tiling::Register].into_iter().try_for_each(check)
}

//! A WGSL shader of your own as an op with a gradient: the activation `x / (1 + |x|)`.

use tilegrad::{DType, Device, Result, Tensor, WgslOp, custom_gradient, gradcheck};

const WORKGROUP: usize = 64;
const SOFTSIGN: &str = "
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < arrayLength(&y) {
        y[id.x] = x[id.x] / (1.0 + abs(x[id.x]));
    }
}";

fn softsign(shader: &WgslOp, x: &Tensor) -> Result<Tensor> {
    let workgroups = [x.len().div_ceil(WORKGROUP) as u32, 1, 1];
    custom_gradient(
        &[x],
        |x| shader.call(&[&x[0]], x[0].shape(), DType::F32, workgroups),
        // Written in ordinary ops, the gradient is fused with its neighbours and can be differentiated again.
        |x, _, dy| Ok(vec![(dy / x[0].abs()?.add(1)?.square())?]),
    )
}

fn main() -> Result<()> {
    let shader = WgslOp::new(SOFTSIGN)?;
    let x = Tensor::new([-3.0, -1.0, 0.25, 1.0], &Device::gpu()?)?;
    println!("{}", softsign(&shader, &x)?);
    gradcheck(&[&x], |x| softsign(&shader, &x[0]))?;
    println!("the gradient agrees with finite differences");
    Ok(())
}

//! What the whole process holds, so no other test may run in it.

use tilegrad::{Device, Result, Tensor};

#[test]
fn the_system_gets_back_the_buffers_that_the_cpu_frees() -> Result<()> {
    let device = Device::cpu();
    let held = || memory_stats::memory_stats().unwrap().physical_mem >> 20;
    let mebibytes = |count: usize| {
        let x = Tensor::arange(0, count << 18, 1, &device)?.add(1)?;
        x.eval().map(|()| x)
    };
    // After freeing one so large, glibc takes smaller ones from its heap.
    drop(mebibytes(24)?);
    device.trim();
    let mut all: Vec<Tensor> = (0..64).map(|_| mebibytes(4)).collect::<Result<_>>()?;
    let before = held();
    all.drain(..63).for_each(drop);
    device.trim();
    assert!(held() + 200 < before, "{before} MiB, and then {}", held());
    Ok(())
}

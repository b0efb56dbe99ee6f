//! Attention within a packed row.

use tilegrad::AdapterClass::{Amd, Nvidia};
use tilegrad::{AttentionOptions, DType, Device, Result, Tensor, TokenTree};

use super::case::{Case, PLAIN};
use crate::devices::{dry_run, gpu, growth, with_policy};
use crate::outcomes::assert_fails;

fn check_forests(dtype: DType, window: Option<usize>, device: &Device) -> Result<()> {
    for (len, rarity) in [(1, 2), (9, 3), (70, 2), (129, 12), (200, 50), (150, 900)] {
        let case = Case { dtype, batch: 1, group: 2, queries: len, keys: len, tree: Some(rarity), window, ..PLAIN };
        case.data().check(device, true)?;
    }
    Ok(())
}

#[test]
fn the_composed_form_agrees_with_f64() -> Result<()> {
    check_forests(DType::F32, None, &Device::cpu())?;
    check_forests(DType::F32, Some(7), &Device::cpu())?;
    Case { queries: 90, keys: 90, tree: Some(9), window: Some(20), ..PLAIN }.data().check(&gpu(), true)
}

#[test]
fn the_kernels_agree_with_f64() -> Result<()> {
    check_forests(DType::F32, Some(23), &with_policy(Nvidia))?;
    check_forests(DType::F16, None, &with_policy(Nvidia))?;
    check_forests(DType::F16, Some(70), &with_policy(Amd))
}

#[test]
fn a_row_costs_what_its_sequences_do_and_any_tree_replays_its_plan() -> Result<()> {
    let device = dry_run(Nvidia);
    let x = Tensor::rand([1, 2, 512, 64], &device)?;
    let attend = |each: usize| {
        let tree = TokenTree::new(&Vec::from_iter((0..512).map(|place| place % each)), &device).unwrap();
        x.attention(&x, &x, AttentionOptions::new().tree(&tree)).unwrap().eval().unwrap();
    };
    x.eval()?;
    let flops = |each| growth(&device, |counters| counters.flops, || attend(each)) as f64;
    assert!((flops(128) / flops(512) - 129.0 / 513.0).abs() < 1e-4);
    assert_eq!(growth(&device, |counters| counters.plans_built, || attend(77)), 0);
    Ok(())
}

#[test]
fn a_bad_tree_is_named() -> Result<()> {
    let device = Device::cpu();
    assert_fails(TokenTree::new(&[0, 2], &device), "token 1 has the depth 2, and no parent");
    let x = Tensor::rand([3, 4], &device)?;
    let options = AttentionOptions::new().tree(&TokenTree::new(&[0, 1], &device)?);
    assert_fails(x.attention(&x, &x, options), "the tree has 2 tokens");
    Ok(())
}

//! Assertions on tensors and errors.

use tilegrad::{Result, Tensor};

#[track_caller]
pub fn assert_within(ours: &Tensor, expected: &Tensor, tolerance: f32, what: &str) {
    assert_eq!(ours.shape(), expected.shape(), "{what}");
    let device = ours.device();
    let [ours, expected] = [ours, expected].map(|x| x.to_vec::<f32>().unwrap());
    for (place, (ours, expected)) in ours.into_iter().zip(expected).enumerate() {
        assert!((ours - expected).abs() <= tolerance, "{what} on {device}: element {place} is {ours}, not {expected}");
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("no error, where one should say: {cause}") };
    assert!(error.to_string().contains(cause), "\"{error}\" does not say \"{cause}\"");
}

//! Buffers that are set aside for a run, so that steps of every length use the same ones.

use crate::Device;

/// While it lasts, the device's pool lends a larger free buffer where it has none of the right size.
pub struct Reservation(Device);

impl Reservation {
    /// Fills the pool until the device has buffers of these `sizes`, which are all that it holds in the largest step.
    /// `None` if they do not fit.
    pub fn new(device: &Device, sizes: &[u64]) -> Option<Self> {
        device.trim();
        let peak_bytes = device.counters().peak_bytes;
        let mut present = device.backend().buffer_sizes();
        let missing =
            sizes.iter().filter(|size| present.binary_search(size).map(|place| present.remove(place)).is_err());
        let buffers: Result<Vec<_>, _> = missing.map(|&bytes| device.backend().allocate(bytes)).collect();
        // They were in use only so that each would be a new one.
        device.backend().update_counters(|counters| counters.peak_bytes = peak_bytes);
        device.backend().set_lending(buffers.is_ok());
        buffers.ok().map(|_| Self(device.clone()))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.backend().set_lending(false);
    }
}

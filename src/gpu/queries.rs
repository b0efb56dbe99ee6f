//! The timestamp queries of a profile.

use std::ops::Range;

/// A device's one set of timestamp queries, since Metal allows a process only 32. Batches use it as a ring buffer, and
/// each copies its timestamps out as it ends.
pub struct Queries {
    pub set: wgpu::QuerySet,
    next: u32,
}

impl Queries {
    const COUNT: u32 = wgpu::QUERY_SET_MAX_QUERIES;

    pub fn new(device: &wgpu::Device) -> Self {
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: Self::COUNT };
        Self { set: device.create_query_set(&descriptor), next: 0 }
    }

    pub fn take(&mut self, count: u32) -> Range<u32> {
        let first = if self.next + count > Self::COUNT { 0 } else { self.next };
        self.next = first + count;
        first..self.next
    }
}

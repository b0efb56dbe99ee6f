//! Detecting failed work on Metal, which does not report it: each batch ends by incrementing a counter, and a read
//! checks the count.

use wgpu::util::DeviceExt;

pub(super) struct Receipts {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    count: wgpu::Buffer,
    expected: u32,
}

impl Receipts {
    pub fn new(device: &wgpu::Device) -> Self {
        // Not 0, which is what a copy that failed leaves.
        let expected = 1_u32;
        let count = device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents: &expected.to_ne_bytes(),
            usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC,
        });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device.create_shader_module(wgpu::include_wgsl!("../../shaders/receipt.wgsl")),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: count.as_entire_binding() }],
        });
        Self { pipeline, bind_group, count, expected }
    }

    /// Increments the counter at the end of `pass`. It has to be in the same pass as the work, since each pass is a
    /// command buffer of its own on Metal.
    pub fn sign(&mut self, pass: &mut wgpu::ComputePass) {
        self.expected = self.expected.wrapping_add(1);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// Copies the count to the last word of `staging`, and gives what it should be.
    pub fn copy(&self, encoder: &mut wgpu::CommandEncoder, staging: &wgpu::Buffer) -> u32 {
        encoder.copy_buffer_to_buffer(&self.count, 0, staging, staging.size() - 4, 4);
        self.expected
    }
}

#[cfg(test)]
mod tests {
    use crate::{AdapterClass, Device, DeviceOptions, Error, Result, Tensor};

    #[test]
    fn a_read_after_a_batch_that_never_ran_is_an_error() -> Result<()> {
        let device = Device::gpu_with(&DeviceOptions::new().policy(AdapterClass::Apple))?;
        let x = Tensor::new([1.0, 2.0], &device)?;
        assert_eq!(x.sum(..)?.item::<f32>()?, 3.0);

        let doubled = x.mul(2)?;
        device.evaluate_for_read(&doubled.view().node)?;
        assert!(device.backend().gpu()?.stream.lock().held.take().is_some());
        assert!(matches!(doubled.to_vec::<f32>(), Err(Error::DeviceLost { .. })));
        Ok(())
    }
}

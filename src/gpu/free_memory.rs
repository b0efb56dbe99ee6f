//! How much GPU memory is free, which wgpu does not report.

use super::{AdapterKind, Gpu, host_memory};
use crate::options::DryRun;

impl Gpu {
    pub fn free_bytes(&self) -> Option<u64> {
        if let Some(DryRun::Class(_)) = self.options.dry_run {
            return None;
        }
        let is_discrete = self.info.kind == AdapterKind::Discrete;
        let probed = || (is_discrete && self.info.backend == "dx12").then(|| self.probe());
        let own = vulkan_budget(&self.device).or_else(|| metal_budget(&self.device)).or_else(probed);
        // Leave room for pipelines, parameters and staging, and for blocks that are partly used.
        let for_tensors = own.map(|bytes| bytes.saturating_sub((64 << 20) + bytes / 32));
        let shared_with_host = host_memory::free().filter(|_| !is_discrete);
        [for_tensors, shared_with_host].into_iter().flatten().min()
    }

    /// Allocates buffers until one is refused, which wgpu does at the driver's budget. They are never touched.
    fn probe(&self) -> u64 {
        const STEP: u64 = 128 << 20;
        let held: Vec<_> =
            (0..2048).map_while(|_| self.create_buffer(STEP, wgpu::BufferUsages::STORAGE).ok()).collect();
        let bytes = held.len() as u64 * STEP;
        drop(held);
        self.release_dropped_buffers();
        bytes
    }
}

/// What is left of the budget of the device's largest heap.
#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
fn vulkan_budget(device: &wgpu::Device) -> Option<u64> {
    use ash::vk;
    // SAFETY: the handles are only asked about their memory, while the guard keeps them alive.
    let device = unsafe { device.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let instance = device.shared_instance().raw_instance();
    let adapter = device.raw_physical_device();
    let has_budget = device.enabled_device_extensions().contains(&ash::ext::memory_budget::NAME)
        && device.shared_instance().instance_api_version() >= vk::API_VERSION_1_1;
    // SAFETY: as above.
    let memory = unsafe { instance.get_physical_device_memory_properties(adapter) };
    let local = memory.memory_heaps_as_slice().iter().enumerate();
    let local = local.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
    if !has_budget {
        return Some(heap.size);
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: as above; the version and the extension were checked.
    unsafe { instance.get_physical_device_memory_properties2(adapter, &mut properties) };
    Some(budget.heap_budget[index].saturating_sub(budget.heap_usage[index]))
}

#[cfg(not(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd")))]
fn vulkan_budget(_: &wgpu::Device) -> Option<u64> {
    None
}

/// What is left of the memory that Metal can use without paging.
#[cfg(target_vendor = "apple")]
fn metal_budget(device: &wgpu::Device) -> Option<u64> {
    use objc2_metal::MTLDevice;
    // SAFETY: the handle is only asked about its memory, while the guard keeps it alive.
    let device = unsafe { device.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = device.raw_device();
    Some(device.recommendedMaxWorkingSetSize().saturating_sub(device.currentAllocatedSize() as u64))
}

#[cfg(not(target_vendor = "apple"))]
fn metal_budget(_: &wgpu::Device) -> Option<u64> {
    None
}

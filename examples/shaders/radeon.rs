//! Mesa's compiler for Radeon cards. With `RADV_FORCE_FAMILY` set, its Vulkan driver compiles for a card that is not there.

use std::fmt;

use anyhow::{Context, Result};
use ash::khr::pipeline_executable_properties as properties;
use ash::vk;

pub struct Compiler {
    _library: ash::Entry,
    device: ash::Device,
    properties: properties::Device,
}

/// What one invocation of a compiled shader uses.
pub struct Report {
    registers: u64,
    spilled_registers: u64,
    /// Arrays that could not stay in registers are here.
    scratch_bytes: u64,
    instructions: u64,
    branches: u64,
}

impl Report {
    pub fn spills(&self) -> bool {
        self.spilled_registers > 0 || self.scratch_bytes > 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { registers, spilled_registers, scratch_bytes, instructions, branches } = self;
        write!(f, "{registers:3} registers, {spilled_registers} spilled, {scratch_bytes} bytes of scratch, ")?;
        write!(f, "{instructions:5} instructions, {branches:3} branches")
    }
}

impl Compiler {
    pub fn open() -> Result<Self> {
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        let mut reports =
            vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
        let (queue, extension) =
            ([vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])], [properties::NAME.as_ptr()]);
        let wanted = vk::DeviceCreateInfo::default().queue_create_infos(&queue).enabled_extension_names(&extension);
        // SAFETY: every description outlives its call, and the library outlives the device.
        unsafe {
            let library = ash::Entry::load()?;
            let instance =
                library.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
            let is_radeon =
                |card: &vk::PhysicalDevice| instance.get_physical_device_properties(*card).vendor_id == 0x1002;
            let card = instance.enumerate_physical_devices()?.into_iter().find(is_radeon);
            let card = card.context("Mesa's Radeon driver is not loaded; run this through .ci/shaders")?;
            let device = instance.create_device(card, &wanted.push_next(&mut reports), None)?;
            Ok(Self { properties: properties::Device::new(&instance, &device), device, _library: library })
        }
    }

    pub fn report(&self, module: &naga::Module, spirv: &[u32]) -> Result<Report> {
        let mut bindings = Vec::new();
        for (_, global) in module.global_variables.iter() {
            let Some(place) = global.binding else { continue };
            let kind = match global.space {
                naga::AddressSpace::Uniform => vk::DescriptorType::UNIFORM_BUFFER,
                _ => vk::DescriptorType::STORAGE_BUFFER,
            };
            let binding = vk::DescriptorSetLayoutBinding::default().binding(place.binding).descriptor_type(kind);
            bindings.push(binding.descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE));
        }
        // SAFETY: naga has validated the shader, and the layout has each of its bindings. Nothing is run.
        let statistics = unsafe {
            let set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let sets = [self.device.create_descriptor_set_layout(&set, None)?];
            let layout = self
                .device
                .create_pipeline_layout(&vk::PipelineLayoutCreateInfo::default().set_layouts(&sets), None)?;
            let shader = self.device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(spirv), None)?;
            let stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE);
            let wanted =
                vk::ComputePipelineCreateInfo::default().stage(stage.module(shader).name(c"main")).layout(layout);
            let wanted = [wanted.flags(vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR)];
            let built = self.device.create_compute_pipelines(vk::PipelineCache::null(), &wanted, None);
            let executable = vk::PipelineExecutableInfoKHR::default().pipeline(built.map_err(|(_, error)| error)?[0]);
            self.properties.get_pipeline_executable_statistics(&executable)?
        };
        let figure = |name: &std::ffi::CStr| {
            let found = statistics.iter().find(|statistic| statistic.name_as_c_str() == Ok(name));
            // SAFETY: all of this driver's statistics are whole numbers.
            found
                .map(|statistic| unsafe { statistic.value.u64 })
                .with_context(|| format!("the driver gives no {name:?}"))
        };
        Ok(Report {
            registers: figure(c"VGPRs")?,
            spilled_registers: figure(c"Spilled VGPRs")?,
            scratch_bytes: figure(c"Scratch size")?,
            instructions: figure(c"Instructions")?,
            branches: figure(c"Branches")?,
        })
    }
}

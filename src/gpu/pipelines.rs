//! Compiling shaders, and the cache of them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Gpu;
use super::kernels::Variant;
use crate::Result;

/// Past this the cache starts afresh. Plans keep the pipelines that they use, and have a cap of their own.
const MAX_PIPELINES: usize = 512;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Key {
    Kernel(Variant),
    /// A user's source, and its number of inputs.
    User(Arc<str>, usize),
}

#[derive(Clone)]
pub struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines(FxHashMap<Key, Pipeline>);

impl Gpu {
    pub(super) fn pipeline(&self, key: Key) -> Result<Pipeline> {
        let Pipelines(cache) = &mut *self.pipelines.lock();
        if let Some(pipeline) = cache.get(&key) {
            return Ok(pipeline.clone());
        }
        let source = match &key {
            Key::Kernel(variant) => variant.source()?,
            Key::User(source, _) => source.to_string(),
        };
        if self.options.print_plans {
            eprintln!("{source}");
        }
        // wgpu's own error leaves out the compiler's message.
        let explain = |error| super::user::parse(&source).err().unwrap_or(error);
        let pipeline = self.create(|| self.build(&key, &source)).map_err(explain)?;
        self.pool.counters(|counters| counters.pipelines_built += 1);
        if cache.len() >= MAX_PIPELINES {
            cache.clear();
        }
        Ok(cache.entry(key).or_insert(pipeline).clone())
    }

    fn build(&self, key: &Key, source: &str) -> Pipeline {
        use wgpu::BufferBindingType::{Storage, Uniform};
        let storage = |written: bool| Storage { read_only: !written };
        let mut checks = wgpu::ShaderRuntimeChecks::checked();
        let (label, bindings, zeroed): (_, Vec<_>, _) = match key {
            Key::User(_, inputs) => {
                ("WgslOp", (0..=*inputs).map(|binding| storage(binding == *inputs)).collect(), true)
            }
            Key::Kernel(variant) => {
                (checks.force_loop_bounding, checks.bounds_checks) = (false, !self.options.unchecked_bounds);
                let bindings = [Uniform].into_iter().chain(variant.writes().into_iter().map(storage));
                (variant.file(), bindings.collect(), variant.needs_zeroed_memory())
            }
        };
        let label = Some(label);
        let descriptor = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
        // SAFETY: a user's shader keeps every check. In our own, each loop counts up to a size that the launcher
        // bounds, and the launcher checks each operand's range against its buffer before every dispatch. Edge tiles
        // clamp their indices to that range, gathers and scatters test theirs, and local arrays have fixed sizes.
        let module = unsafe { self.device.create_shader_module_trusted(descriptor, checks) };
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(bindings).map(entry).collect();
        let layout =
            self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let layouts = wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size: 0 };
        let compute = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.device.create_pipeline_layout(&layouts)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: zeroed,
            },
            cache: None,
        });
        Pipeline { compute, layout }
    }
}

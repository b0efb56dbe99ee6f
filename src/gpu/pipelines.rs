//! Compiling shaders, and the pipeline cache.

use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Gpu;
use super::kernels::Shader;
use crate::Result;

/// Past this the cache starts afresh. Plans keep the pipelines that they use, and have a cap of their own.
const MAX_PIPELINES: usize = 512;

#[derive(Clone)]
pub struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    /// Whether it writes each storage buffer. Pipelines that agree in this can use one another's bind groups.
    pub writes: Arc<[bool]>,
}

#[derive(Default)]
pub struct Pipelines(FxHashMap<Shader, Pipeline>);

impl Gpu {
    /// The pipeline of each shader. New ones are compiled in parallel.
    pub(super) fn pipelines(&self, shaders: &[&Shader]) -> Result<Vec<Pipeline>> {
        let Pipelines(cache) = &mut *self.pipelines.lock();
        if cache.len() >= MAX_PIPELINES {
            cache.clear();
        }
        let mut seen = FxHashSet::default();
        let new: Vec<&Shader> = shaders.iter().copied().filter(|&x| !cache.contains_key(x) && seen.insert(x)).collect();
        let built: Vec<OnceLock<Result<Pipeline>>> = new.iter().map(|_| OnceLock::new()).collect();
        let next = AtomicUsize::new(0);
        let build_the_rest = || loop {
            let index = next.fetch_add(1, Relaxed);
            let Some(shader) = new.get(index) else { break };
            built[index].get_or_init(|| self.pipeline(shader));
        };
        // Not rayon's workers, which could steal the user's jobs while this lock is held.
        std::thread::scope(|scope| {
            let cores = if new.len() > 1 { std::thread::available_parallelism().map_or(1, usize::from) } else { 1 };
            for _ in 1..cores.min(new.len()) {
                // A thread that cannot start leaves its share to this one.
                drop(std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, build_the_rest));
            }
            build_the_rest();
        });
        for (shader, pipeline) in new.into_iter().zip(built.into_iter().filter_map(OnceLock::into_inner)) {
            cache.insert(shader.clone(), pipeline?);
        }
        Ok(shaders.iter().map(|shader| cache[shader].clone()).collect())
    }

    fn pipeline(&self, shader: &Shader) -> Result<Pipeline> {
        let source = shader.source()?;
        #[cfg(test)]
        let source = if self.options.spoils_tensor_cores { source.replace("coopLoadT<", "coopLoad<") } else { source };
        log::trace!(target: "tilegrad::shaders", "{source}");
        if self.options.print_plans {
            crate::error::note!("{source}");
        }
        // wgpu's own error leaves out the compiler's message.
        let explain = |error| super::user::parse(&source).err().unwrap_or(error);
        let pipeline = self.create(|| self.build(shader, &source)).map_err(explain)?;
        self.pool.counters(|counters| counters.pipelines_built += 1);
        Ok(pipeline)
    }

    fn checks(&self, shader: &Shader) -> wgpu::ShaderRuntimeChecks {
        let mut checks = wgpu::ShaderRuntimeChecks::checked();
        if !matches!(shader, Shader::User { .. }) {
            let unchecked = self.options.unchecked_bounds.unwrap_or(shader.is_tiled());
            checks.force_loop_bounding = false;
            checks.bounds_checks = !unchecked;
            checks.int_div_checks = !(unchecked && shader.is_tiled());
        }
        checks
    }

    fn build(&self, shader: &Shader, source: &str) -> Pipeline {
        use wgpu::BufferBindingType::{Storage, Uniform};
        let is_user_shader = matches!(shader, Shader::User { .. });
        let storage = shader.writes().into_iter().map(|written| Storage { read_only: !written });
        let bindings = (!is_user_shader).then_some(Uniform).into_iter().chain(storage);
        let label = Some(shader.name());
        let descriptor = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
        // SAFETY: a user's shader keeps every check. In our own, each loop counts up to a size that the launcher
        // bounds, and the launcher checks each operand's range against its buffer before every dispatch. Edge tiles
        // clamp their indices to that range and divide only by sizes, gathers and scatters test their indices, and
        // local arrays have fixed sizes.
        let module = unsafe { self.device.create_shader_module_trusted(descriptor, self.checks(shader)) };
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
                zero_initialize_workgroup_memory: is_user_shader,
            },
            cache: None,
        });
        Pipeline { compute, layout, writes: shader.writes().into_iter().collect() }
    }
}

//! A variant's WGSL: the files in `shaders/`, filled in.
//!
//! They are MiniJinja templates. A line that begins with `#` is a statement, and `{{ }}` holds an expression.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value as Json, context};

use super::operand::{OperandVariant, element_type, type_name};
use super::{KernelKind, Part, Shader, Variant, suffix};
use crate::kernel::{Binding, ColumnLoop, Instr, Interface, MATMUL_SUM, Map, Passes, Reduction, Role, Setting, Value};
use crate::{DType, Error, Result};

macro_rules! shader_files {
    ($($name:literal),+) => {
        [$(($name, include_str!(concat!("../../../shaders/", $name)))),+]
    };
}

static TEMPLATES: LazyLock<Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_syntax(SyntaxConfig::builder().line_statement_prefix("#").build()?);
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    templates.set_keep_trailing_newline(true);
    let files = shader_files!(
        "attention_cooperative_memory.wgsl",
        "attention_plain_memory.wgsl",
        "fused.wgsl",
        "halves.wgsl",
        "index.wgsl",
        "launch.wgsl",
        "math.wgsl",
        "matmul.wgsl",
        "lavapipe/matmul_register.wgsl",
        "matmul_workgroup.wgsl",
        "operands.wgsl",
        "program.wgsl",
        "runs.wgsl",
        "slab.wgsl",
        "settings.wgsl",
        "tile.wgsl",
        "tile_plain.wgsl",
        "tile_quantised.wgsl",
        "tile_tensor.wgsl",
        "tile_walk.wgsl",
        "windows.wgsl"
    );
    for (name, text) in files {
        templates.add_template(name, text)?;
    }
    Ok(templates)
});

impl Shader {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Generated(variant) => variant.file(),
            Self::HandWritten(interface) => interface.family.name,
            Self::User { .. } => "WgslOp",
        }
    }

    pub fn source(&self) -> Result<String> {
        render(self.name(), |templates| match self {
            Self::Generated(variant) => templates.get_template(variant.file())?.render(variant.context()),
            Self::HandWritten(interface) => hand_written(interface, templates),
            Self::User { source, .. } => Ok(source.to_string()),
        })
    }
}

fn render(name: &str, fill: impl FnOnce(&Environment) -> Result<String, minijinja::Error>) -> Result<String> {
    let failed =
        |error: &minijinja::Error| Error::Device { message: format!("the template of {name} is wrong: {error:#}") };
    fill(TEMPLATES.as_ref().map_err(failed)?).map_err(|error| failed(&error))
}

/// A file that shaders include, and that depends only on `settings`, as a module of its own.
pub(super) fn with_settings(file: &str, settings: &[(&'static str, Setting)]) -> Result<String> {
    render(file, |templates| {
        let variables: BTreeMap<_, _> = settings.iter().copied().collect();
        let constants = templates.get_template("settings.wgsl")?.render(context! { settings })?;
        Ok(format!("enable f16;\n{constants}{}", templates.get_template(file)?.render(&variables)?))
    })
}

fn hand_written(interface: &Interface, templates: &Environment) -> Result<String, minijinja::Error> {
    let Interface { family, settings, bindings, words, on_tensor_cores, has_f16 } = interface;
    let element = |x: &Binding| element_type(x.dtype, x.pack, x.role != Role::Read, *has_f16);
    let buffer = |x @ Binding { name, role, dtype, pack }: &Binding| {
        let written = *role != Role::Read;
        let halves = *dtype == DType::F16;
        // A computed type is never f16, so neither flag matters.
        let value = element_type(dtype.computed(), *pack, false, false);
        context! { name, pack, value, element => element(x), written, halves }
    };
    let variables: BTreeMap<_, _> = settings.iter().copied().collect();
    templates.get_template("launch.wgsl")?.render(context! {
        body => templates.render_named_str(family.name, family.shader, &variables)?,
        f16 => *on_tensor_cores || bindings.iter().any(|binding| element(binding) == "f16"),
        halves => bindings.iter().any(|binding| binding.dtype == DType::F16),
        buffers => bindings.iter().map(buffer).collect::<Vec<_>>(),
        settings => Vec::from_iter(settings.iter().filter(|(_, value)| !matches!(value, Setting::Choice(_)))),
        words,
        on_tensor_cores,
    })
}

impl Variant {
    pub fn file(&self) -> &'static str {
        match self.family() {
            KernelKind::Fused(_) => "fused.wgsl",
            KernelKind::Workgroup { .. } => "matmul_workgroup.wgsl",
            KernelKind::Register(_) => "lavapipe/matmul_register.wgsl",
            KernelKind::Index(_) => "index.wgsl",
        }
    }

    fn context(&self) -> Json {
        let element = |(buffer, written): (usize, bool)| {
            let first = self.operands.iter().find(|operand| operand.buffer == Some(buffer));
            (written, first.map(|operand| operand.element(written, self.has_f16)).unwrap_or_default())
        };
        let buffers: Vec<(bool, String)> = self.writes().into_iter().enumerate().map(element).collect();
        let settings = match self.family() {
            KernelKind::Workgroup { tile, a } => {
                tile.settings([a, 1 - a].map(|operand| self.operands[operand].along == "k"), self.operands[0].computed)
            }
            _ => Vec::new(),
        };
        let numbered: Vec<(usize, &Part)> = self.parts.iter().enumerate().collect();
        let parts =
            numbered.chunk_by(|_, (_, next)| next.is_addend).map(|with_addends| self.part_context(with_addends));
        let mut values = self.parts.iter().flat_map(|part| &part.program.values);
        context! {
            settings,
            parts => parts.collect::<Vec<_>>(),
            sizes => self.size_names,
            operands => self.operands,
            scalars => self.scalars,
            int64 => self.int64,
            f16 => self.uses_tensor_cores() || buffers.iter().any(|(_, element)| element == "f16"),
            halves => self.operands.iter().any(OperandVariant::has_halves) || values.any(|x| x.dtype == DType::F16),
            buffers => buffers.iter().map(|(written, element)| context! { written, element }).collect::<Vec<_>>(),
            product => MATMUL_SUM,
            ..Json::from_serialize(settings.iter().copied().collect::<BTreeMap<_, _>>())
        }
    }

    /// The template variables of one kernel. `with_addends` is its part and then its addends', each with its index.
    fn part_context(&self, with_addends: &[(usize, &Part)]) -> Json {
        let (number, part) = with_addends[0];
        let reduced = |span: &super::operand::Span| matches!(span.name, "column" | "k") && span.rank > 0;
        let passes = Passes::of(&part.program, |operand| self.operands[operand].ranges.iter().any(reduced));
        let loops = passes.loops.iter().map(
            |ColumnLoop { before, body, fresh, reduces, stores }| context! { before, body, fresh, reduces, stores },
        );
        let choices = match part.family {
            KernelKind::Fused(teams) => Json::from_serialize(teams),
            KernelKind::Register(tile) => Json::from_serialize(tile),
            KernelKind::Index(indexing) => Json::from_serialize(indexing),
            KernelKind::Workgroup { .. } => context! { pack => 4 },
        };
        let pair = |&(number, part): &(usize, &Part)| {
            let KernelKind::Workgroup { a, .. } = part.family else { return None };
            Some(context! { s => suffix(number), a => part.operands.start + a, b => part.operands.start + 1 - a })
        };
        context! {
            s => suffix(number),
            k => choices,
            operands => part.operands.clone().collect::<Vec<_>>(),
            pairs => with_addends.iter().filter_map(pair).collect::<Vec<_>>(),
            values => (0..part.program.values.len()).map(|id| part.value(id, &passes)).collect::<Vec<_>>(),
            loops => loops.collect::<Vec<_>>(),
            after => passes.after,
            stores => passes.stores,
        }
    }
}

impl Part {
    /// A value as `shaders/program.wgsl` wants it. In its name and code, `@` stands for the element of the pack.
    fn value(&self, id: usize, passes: &Passes) -> Json {
        let across = matches!(self.family, KernelKind::Fused(shape) if shape.across);
        let name = |id: usize| format!("v{id}_{}", if across && !passes.per_column[id] { "0" } else { "@" });
        let Value { instr, dtype } = &self.program.values[id];
        let computed = type_name(dtype.computed());
        let inputs: Vec<String> = instr.inputs().iter().map(|&input| name(input)).collect();
        let from = instr.inputs().first().map_or(*dtype, |&input| self.program.values[input].dtype);
        let fill = |code: Option<&str>, x: &str, y: &str| code.unwrap_or_default().replace("$x", x).replace("$y", y);
        let code = match *instr {
            Instr::Load(_) => format!("x{id}[@]"),
            Instr::Scalar(scalar) => format!("bitcast<{computed}>(params.scalar{scalar})"),
            Instr::Map(Map::Unary(op), _) => fill(op.wgsl(from), &inputs[0], ""),
            Instr::Map(Map::Binary(op), _) => fill(op.wgsl(from), &inputs[0], &inputs[1]),
            Instr::Map(Map::Select, _) => format!("select({}, {}, {} != 0)", inputs[2], inputs[1], inputs[0]),
            Instr::Map(Map::Cast, _) => fill(Some(cast(from, *dtype)), &inputs[0], ""),
            Instr::Reduce(op, _) => fill(op.combine().wgsl(from), "$x", "$y"),
        };
        let operand = if let Instr::Load(operand) = *instr { Some(operand) } else { None };
        let identity = if let Instr::Reduce(op, _) = *instr { Some(identity(op, from)) } else { None };
        context! { name => name(id), code, computed, operand, identity, input => inputs.first() }
    }
}

fn cast(from: DType, to: DType) -> &'static str {
    match (from.is_float(), to) {
        _ if from == to => "$x",
        (true, DType::Bool) => "i32(magnitude_bits($x) != 0u)",
        (true, DType::I32) => "to_int($x)",
        (true, DType::F16) => "round_to_half($x)",
        (false, DType::Bool) => "i32($x != 0)",
        (false, DType::F16) => "round_to_half(f32($x))",
        (false, DType::F32) => "f32($x)",
        (true, DType::F32) | (false, DType::I32) => "$x",
    }
}

fn identity(op: Reduction, dtype: DType) -> &'static str {
    let [float, int] = match op {
        Reduction::Sum => ["0f", "0i"],
        Reduction::Product => ["1f", "1i"],
        Reduction::Max => ["minus_infinity()", "-2147483647i - 1i"],
        Reduction::Min => ["infinity()", "2147483647i"],
    };
    if dtype.is_float() { float } else { int }
}

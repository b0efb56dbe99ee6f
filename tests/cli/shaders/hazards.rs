//! The rules for shaders in CONTRIBUTING.md that can be checked without the vendors' compilers.

use std::collections::BTreeSet;

use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{
    Block, CooperativeRole, CooperativeSize, Expression, Function, Handle, Literal, Module, ScalarKind, Statement,
    TypeInner,
};

use super::{hlsl_of, parse};

/// What a driver is known to refuse or to get wrong.
#[derive(Debug, PartialEq)]
pub enum Hazard {
    /// FXC cannot assign a part of a matrix or of a vector by an index that is not a literal.
    IndexedAssignment,
    /// Metal may read a plain workgroup variable before the barrier that should come first.
    UniformLoad,
    /// LLVM makes a float comparison of a constant test of a float's exponent, and fast math may then fold that.
    ConstantMask,
    /// Nothing says that Metal's `{}` gives a fragment of zeros.
    UnsetFragment,
}

pub fn find(module: &Module, info: &ModuleInfo) -> Vec<Hazard> {
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let entries = module.entry_points.iter().enumerate().map(|(at, entry)| (&entry.function, info.get_entry_point(at)));
    let mut found = Vec::from_iter(never_loads_its_sums(module).then_some(Hazard::UnsetFragment));
    for (function, info) in functions.chain(entries) {
        found.extend(hazards_in(&function.body, function, info, module));
        found.extend(function.expressions.iter().filter_map(|(_, x)| of_expression(x, function, info, module)));
    }
    found
}

/// Whether it multiplies Metal's fragments into sums that cannot have come from stored zeros.
fn never_loads_its_sums(module: &Module) -> bool {
    let is_sum = |(_, ty): (_, &naga::Type)| {
        matches!(ty.inner, TypeInner::CooperativeMatrix { rows: CooperativeSize::Eight, role: CooperativeRole::C, .. })
    };
    let functions = module.functions.iter().map(|(_, function)| function);
    let all = functions.chain(module.entry_points.iter().map(|entry| &entry.function));
    let expressions: Vec<&Expression> = all.flat_map(|function| function.expressions.iter().map(|(_, x)| x)).collect();
    module.types.iter().any(is_sum)
        && expressions.iter().any(|x| matches!(x, Expression::CooperativeMultiplyAdd { .. }))
        && !expressions.iter().any(|x| matches!(x, Expression::CooperativeLoad { role: CooperativeRole::C, .. }))
}

fn of_expression(expression: &Expression, function: &Function, info: &FunctionInfo, module: &Module) -> Option<Hazard> {
    let is_float_bits = |handle: Handle<Expression>| match function.expressions[handle] {
        Expression::Bitcast { expr, .. } => {
            info[expr].ty.inner_with(&module.types).scalar_kind() == Some(ScalarKind::Float)
        }
        _ => false,
    };
    match *expression {
        Expression::Binary { left, right, .. } if is_float_bits(left) && covers_exponent(right, function) => {
            Some(Hazard::ConstantMask)
        }
        // Of the cards, only Apple's have fragments of this size.
        Expression::ZeroValue(ty) => {
            let is_metals =
                matches!(module.types[ty].inner, TypeInner::CooperativeMatrix { rows: CooperativeSize::Eight, .. });
            is_metals.then_some(Hazard::UnsetFragment)
        }
        _ => None,
    }
}

fn covers_exponent(mask: Handle<Expression>, function: &Function) -> bool {
    const EXPONENT: u32 = 0x7f80_0000;
    match function.expressions[mask] {
        Expression::Literal(Literal::U32(bits)) => bits & EXPONENT == EXPONENT,
        Expression::Literal(Literal::I32(bits)) => bits.cast_unsigned() & EXPONENT == EXPONENT,
        Expression::Splat { value, .. } => covers_exponent(value, function),
        _ => false,
    }
}

/// The name of a helper that naga has defined once for each alias of a type, which no compiler accepts.
pub fn written_twice(hlsl: &str) -> Option<&str> {
    let definitions = hlsl.lines().filter(|line| !line.starts_with(' ') && line.ends_with('{'));
    let names = definitions.filter_map(|line| line.split_once('(')?.0.rsplit(' ').next());
    let mut seen = BTreeSet::new();
    names.filter(|name| name.starts_with("ZeroValue") || name.starts_with("Construct")).find(|&name| !seen.insert(name))
}

fn hazards_in(block: &Block, function: &Function, info: &FunctionInfo, module: &Module) -> Vec<Hazard> {
    let pointee = |pointer: Handle<Expression>| {
        info[pointer].ty.inner_with(&module.types).pointer_base_type().unwrap().inner_with(&module.types).clone()
    };
    let within = |blocks: Vec<&Block>| blocks.iter().flat_map(|x| hazards_in(x, function, info, module)).collect();
    let of_statement = |statement: &Statement| match statement {
        Statement::Block(inner) => within(vec![inner]),
        Statement::If { accept, reject, .. } => within(vec![accept, reject]),
        Statement::Loop { body, continuing, .. } => within(vec![body, continuing]),
        Statement::Switch { cases, .. } => within(cases.iter().map(|case| &case.body).collect()),
        Statement::WorkGroupUniformLoad { pointer, .. } if !matches!(pointee(*pointer), TypeInner::Atomic(_)) => {
            vec![Hazard::UniformLoad]
        }
        &Statement::Store { mut pointer, .. } => loop {
            pointer = match function.expressions[pointer] {
                Expression::Access { base, .. } if !matches!(pointee(base), TypeInner::Array { .. }) => {
                    break vec![Hazard::IndexedAssignment];
                }
                Expression::Access { base, .. } | Expression::AccessIndex { base, .. } => base,
                _ => break Vec::new(),
            };
        },
        _ => Vec::new(),
    };
    block.iter().flat_map(of_statement).collect()
}

#[test]
fn those_patterns_are_found() {
    let found = |body: &str| {
        let main = "@compute @workgroup_size(1) fn main(@builtin(local_invocation_index) i: u32)";
        let (module, info) =
            parse(&format!("enable wgpu_cooperative_matrix; var<workgroup> agreed: u32; {main} {{ {body} }}"));
        find(&module, &info)
    };
    assert_eq!(
        found("var x = mat4x4f(); for (var j = 0; j < 4; j++) { x[j] = vec4f(); }"),
        [Hazard::IndexedAssignment]
    );
    assert_eq!(found("var x: array<vec4f, 2>; x[1][i] = 1.0;"), [Hazard::IndexedAssignment]);
    assert_eq!(found("if i == 0u { agreed = 1u; } let n = workgroupUniformLoad(&agreed);"), [Hazard::UniformLoad]);
    assert_eq!(found("var x: array<vec4f, 4>; x[i].y = 1.0;"), []);
    assert_eq!(found("let x = bitcast<vec4u>(vec4(f32(i))) == vec4(0xff800000u);"), [Hazard::ConstantMask]);
    assert_eq!(found("let x = bitcast<i32>(f32(i)) & 0x7fffffff;"), [Hazard::ConstantMask]);
    assert_eq!(found("let x = bitcast<u32>(f32(i)) & (0x7fffffffu | i);"), []);
    assert_eq!(found("let x = coop_mat8x8<f32, C>();"), [Hazard::UnsetFragment]);
    let unset = "var a: coop_mat8x8<f32, A>; var b: coop_mat8x8<f32, B>; var c: coop_mat8x8<f32, C>;";
    assert_eq!(found(&format!("{unset} c = coopMultiplyAdd(a, b, c);")), [Hazard::UnsetFragment]);
}

#[test]
fn a_helper_that_is_written_twice_is_found() {
    let has_one = |body: &str| {
        let aliases = "alias Quad = vec4f; alias One = array<u32, 1>; alias Other = array<u32, 1>;";
        let main = "@compute @workgroup_size(1) fn main(@builtin(local_invocation_index) i: u32)";
        let (module, info) = parse(&format!("{aliases} {main} {{ {body} }}"));
        written_twice(&hlsl_of(&module, &info)).is_some()
    };
    assert!(has_one("var x = Quad(); var y = vec4f();"));
    assert!(has_one("var x = One(i); var y = Other(i);"));
    assert!(!has_one("var x = Quad(0); var y = vec4f();"));
}

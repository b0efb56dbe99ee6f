//! Tensors by name, and the strict check that comes before loading them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{Error, Param, Result, Tensor, eval};

const OP: &str = "load_state_dict";
/// The most names that an error lists for each kind of mismatch.
const MAX_LISTED: usize = 20;

/// Tensors by name: what models and optimisers save and load.
pub type StateDict = BTreeMap<String, Tensor>;

type Shapes<'a> = BTreeMap<&'a str, &'a [usize]>;

/// `given` in the dtypes and on the devices of `present`, if the two have the same names and shapes.
pub fn conform(given: &StateDict, present: &StateDict, owner: &str) -> Result<StateDict> {
    compare(&shapes(given), &shapes(present), owner).map_err(|message| Error::invalid(OP, message))?;
    let converted = present.iter().map(|(name, like)| Ok((name.clone(), convert(&given[name], like)?)));
    let values = converted.collect::<Result<StateDict>>()?;
    eval(values.values())?;
    Ok(values)
}

/// Sets each of `params`, which may be listed under several names, or sets none.
pub fn load(given: &StateDict, params: &[(String, Param)]) -> Result<()> {
    let mut values = Vec::new();
    for (param, names) in match_names(params, &shapes(given)).map_err(|message| Error::invalid(OP, message))? {
        for other in &names[1..] {
            if !are_equal(&given[names[0]], &given[*other])? {
                return Err(Error::invalid(OP, tied_but_different(names[0], other)));
            }
        }
        values.push((param, convert(&given[names[0]], &param.value())?));
    }
    eval(values.iter().map(|(_, value)| value))?;
    values.iter().try_for_each(|(param, value)| param.set(value))
}

/// Each parameter once, with those of its names that are `given`, of which there is at least one.
pub fn match_names<'a>(
    params: &'a [(String, Param)],
    given: &Shapes,
) -> Result<Vec<(&'a Param, Vec<&'a str>)>, String> {
    let is_given = |name: &String| given.contains_key(&**name);
    let found: BTreeSet<u64> = params.iter().filter(|(name, _)| is_given(name)).map(|(_, param)| param.id()).collect();
    let wanted = params.iter().filter(|(name, param)| is_given(name) || !found.contains(&param.id()));
    compare(given, &wanted.clone().map(|(name, param)| (&**name, param.shape())).collect(), "model")?;
    let mut matched = BTreeMap::new();
    for (name, param) in wanted {
        let (_, names) = matched.entry(param.id()).or_insert((param, Vec::new()));
        names.push(&**name);
    }
    Ok(matched.into_values().collect())
}

pub fn tied_but_different(first: &str, second: &str) -> String {
    format!("{first} and {second} are one tied weight in the model, but their values differ")
}

fn shapes(state: &StateDict) -> Shapes<'_> {
    state.iter().map(|(name, value)| (&**name, value.shape())).collect()
}

fn compare(given: &Shapes, wanted: &Shapes, owner: &str) -> Result<(), String> {
    let only_in =
        |a: &Shapes, b: &Shapes| a.keys().filter(|name| !b.contains_key(*name)).map(|name| name.to_string()).collect();
    let misshapen = wanted.iter().filter_map(|(name, right)| {
        let shape = given.get(name)?;
        (shape != right).then(|| format!("{name} is {shape:?} instead of {right:?}"))
    });
    let faults: [(&str, Vec<String>); 3] = [
        ("missing", only_in(wanted, given)),
        ("unexpected", only_in(given, wanted)),
        ("misshapen", misshapen.collect()),
    ];
    let faults = faults.iter().filter(|(_, names)| !names.is_empty());
    let list = |(kind, names): &(&str, Vec<String>)| match names.split_at_checked(MAX_LISTED) {
        Some((first, rest @ [_, ..])) => format!("{kind}: {} and {} more", first.join(", "), rest.len()),
        _ => format!("{kind}: {}", names.join(", ")),
    };
    let faults: Vec<String> = faults.map(list).collect();
    if faults.is_empty() { Ok(()) } else { Err(format!("this does not fit the {owner}; {}", faults.join("; "))) }
}

fn convert(value: &Tensor, like: &Tensor) -> Result<Tensor> {
    value.detach().cast(like.dtype())?.to_device(like.device())
}

/// Whether all elements are equal, counting NaN as equal to NaN.
fn are_equal(first: &Tensor, second: &Tensor) -> Result<bool> {
    if Arc::ptr_eq(&first.view().node, &second.view().node) && first.layout() == second.layout() {
        return Ok(true);
    }
    let second = second.to_device(first.device())?;
    first.eq(&second)?.logical_or(first.ne(first)?.logical_and(second.ne(&second))?)?.all(..)?.item()
}

//! Tensors by name, and the strict check that comes before loading them.

use std::collections::BTreeMap;

use crate::{Error, Result, Tensor, eval};

/// Tensors by name: what models and optimisers save and load.
pub type StateDict = BTreeMap<String, Tensor>;

/// `given` in the dtypes and on the devices of `present`, if the two have the same names and shapes.
pub fn conform(given: &StateDict, present: &StateDict, owner: &str) -> Result<StateDict> {
    let only_in = |a: &StateDict, b: &StateDict| a.keys().filter(|name| !b.contains_key(*name)).cloned().collect();
    let misshapen = present.iter().filter_map(|(name, value)| {
        let shape = given.get(name)?.shape();
        (shape != value.shape()).then(|| format!("{name} is {shape:?} instead of {:?}", value.shape()))
    });
    let faults: [(&str, Vec<String>); 3] = [
        ("missing", only_in(present, given)),
        ("unexpected", only_in(given, present)),
        ("misshapen", misshapen.collect()),
    ];
    let faults = faults.iter().filter(|(_, names)| !names.is_empty());
    let faults: Vec<String> = faults.map(|(kind, names)| format!("{kind}: {}", names.join(", "))).collect();
    if !faults.is_empty() {
        return Err(Error::invalid("load_state_dict", format!("this does not fit the {owner}; {}", faults.join("; "))));
    }
    let convert = |(name, like): (&String, &Tensor)| {
        Ok((name.clone(), given[name].detach().cast(like.dtype())?.to_device(like.device())?))
    };
    let values = present.iter().map(convert).collect::<Result<StateDict>>()?;
    eval(values.values())?;
    Ok(values)
}

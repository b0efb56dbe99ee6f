//! `tilegrad devices`.

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::{AdapterInfo, Device};

/// List the adapters, best first, with their backends, features and limits
#[derive(clap::Args)]
pub struct Args {
    /// Print one line of JSON for each adapter
    #[arg(long)]
    json: bool,
}

fn adapters() -> Result<Vec<AdapterInfo>> {
    let adapters = Device::adapters()?;
    if adapters.is_empty() {
        // Opening one fails with the advice on how to get an adapter.
        Device::gpu()?;
    }
    Ok(adapters)
}

fn json_of((index, adapter): (usize, &AdapterInfo)) -> Value {
    let limits: Map<_, _> = adapter.limits.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
    json!({
        "index": index, "name": adapter.name, "backend": adapter.backend, "kind": format!("{:?}", adapter.kind).to_lowercase(),
        "class": adapter.class.to_string(), "driver": adapter.driver, "features": adapter.features, "limits": limits,
    })
}

pub fn call() -> Result<Vec<Value>> {
    Ok(Device::adapters()?.iter().enumerate().map(json_of).collect())
}

pub fn run(args: &Args) -> Result<()> {
    for (index, adapter) in adapters()?.iter().enumerate() {
        if args.json {
            say!("{}", json_of((index, adapter)));
            continue;
        }
        let kind = format!("{:?}", adapter.kind).to_lowercase();
        say!("{index}: {}", adapter.name);
        say!("    backend   {}", adapter.backend);
        say!("    kind      {kind}");
        say!("    class     {}", adapter.class);
        say!("    driver    {}", adapter.driver);
        say!("    features  {}", if adapter.features.is_empty() { "none".into() } else { adapter.features.join(", ") });
        say!("    limits");
        let width = adapter.limits.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        for (name, value) in &adapter.limits {
            say!("        {name:width$}  {value}");
        }
    }
    if !args.json {
        // The CPU path has a pool of its own, of the same default size.
        say!("cpu: {} threads", rayon::current_num_threads());
    }
    Ok(())
}

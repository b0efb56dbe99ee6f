//! `tilegrad devices`.

use anyhow::Result;

use crate::Device;
use crate::commands::describe_gpu;

/// List the GPUs, best first, with their backends, features and limits
#[derive(clap::Args)]
pub struct Args {
    /// Print one line of JSON for each GPU
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let adapters = Device::adapters()?;
    if adapters.is_empty() {
        // Opening one fails with the advice on how to get one.
        Device::gpu()?;
    }
    for (index, adapter) in adapters.iter().enumerate() {
        if args.json {
            say!("{}", describe_gpu(index, adapter));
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

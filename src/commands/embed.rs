//! `embed`.

use super::device::DeviceArgs;
use super::frontend::{Frontend, counter, downloads};
use super::values::ModelName;
use crate::models::{Embedder, Repo};
use crate::{Result, Tensor};

declare! {
    pub struct EmbedArgs {
        /// A Hugging Face name such as sentence-transformers/all-MiniLM-L6-v2, or a folder
        #[arg(long, value_name = "NAME[@REVISION]|DIR")]
        model: ModelName,
        #[command(flatten)]
        device: DeviceArgs,
    }
}

impl EmbedArgs {
    /// Loads the model, and gives a row for each text.
    pub fn run(&self, texts: &[impl AsRef<str>], frontend: &dyn Frontend) -> Result<Tensor> {
        let device = self.device.open()?;
        let embedder = Embedder::load(&mut Repo::open(&self.model.get())?.on_progress(downloads(frontend)), &device)?;
        let mut count = counter(frontend);
        let vectors =
            self.device.profiled(&device, frontend, || embedder.embed(texts, |done| count(done, texts.len())))?;
        if vectors.truncated > 0 {
            let length = embedder.length();
            frontend.note(&format!("texts that are truncated at the model's {length} tokens: {}", vectors.truncated));
        }
        Ok(vectors.values)
    }
}

//! Which of a repository's GGUF files is meant.

use crate::io::Gguf;

/// What llama.cpp takes when no tag is given, in order. Failing those, it takes the first model.
const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// What is in the name of a file that only goes with a model: a projector for images, a draft model for speculative
/// decoding, or an importance matrix.
const SIDECARS: [&str; 6] = ["mmproj", "mtp-", "dflash-", "eagle3-", "dspark-", "imatrix"];

/// A GGUF file, whole or split.
struct Candidate {
    parts: Vec<String>,
    /// Its path in lower case, without the number of a part and the extension.
    stem: String,
}

/// How well a name fits a tag. The least is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Misfit {
    may_be_sidecar: bool,
    goes_on_after_tag: bool,
}

impl Candidate {
    fn of(file: &str) -> Option<Self> {
        let parts = Gguf::part_names(file);
        let path = parts.first()?.to_lowercase();
        let stem = path.strip_suffix(".gguf")?.split("-00001-of-").next()?.to_owned();
        Some(Self { parts, stem })
    }

    fn file_name(&self) -> &str {
        self.parts[0].rsplit('/').next().unwrap_or_default()
    }

    /// A word in capitals within a name, as in `Model-MTP-Q8_0.gguf`, may only say what a whole model has.
    fn is_sidecar(&self) -> bool {
        let name = self.file_name();
        let lower = name.to_lowercase();
        lower.contains("mmproj") || SIDECARS.iter().any(|word| name.contains(word) || lower.starts_with(word))
    }

    fn may_be_sidecar(&self) -> bool {
        let lower = self.file_name().to_lowercase();
        SIDECARS.iter().any(|word| lower.contains(word))
    }

    /// `None` unless `tag`, in lower case, is a whole word of its name: `f16` is not in `bf16`, nor `q2_k` in `q2_k_l`.
    fn misfit(&self, tag: &str) -> Option<Misfit> {
        let misfit_at = |(start, _): (usize, &str)| {
            let before = &self.stem[..start];
            let after = &self.stem[start + tag.len()..];
            let starts_word = before.is_empty() || before.ends_with(['-', '.', '_', '/']);
            let ends_word = after.is_empty() || after.starts_with(['-', '.']);
            let misfit = Misfit { may_be_sidecar: self.may_be_sidecar(), goes_on_after_tag: !after.is_empty() };
            (starts_word && ends_word).then_some(misfit)
        };
        self.stem.match_indices(tag).filter_map(misfit_at).min()
    }
}

/// The parts of the model among `files` that `tag` names, by its quantisation or its file, or else of the default one.
pub fn gguf_parts(files: &[String], tag: Option<&str>) -> Result<Vec<String>, String> {
    let mut models = Vec::from_iter(files.iter().filter_map(|file| Candidate::of(file)));
    models.sort_by(|a, b| a.parts.cmp(&b.parts));
    models.dedup_by(|a, b| a.parts == b.parts);
    if let Some(tag) = tag {
        let by_path = models.iter().find(|model| model.parts[0] == tag);
        if let Some(model) = by_path.or_else(|| models.iter().find(|model| model.parts[0].eq_ignore_ascii_case(tag))) {
            return Ok(model.parts.clone());
        }
    }
    models.retain(|model| !model.is_sidecar());
    let Some(first) = models.iter().min_by_key(|model| model.may_be_sidecar()) else {
        return Err("it has no GGUF file of a model".into());
    };
    let Some(tag) = tag else {
        let by_default = |tag| {
            let fits = best_fits(&models, tag);
            plainest(&fits, tag).or(fits.first().copied())
        };
        return Ok(DEFAULT_TAGS.into_iter().find_map(by_default).unwrap_or(first).parts.clone());
    };
    let fits = best_fits(&models, tag);
    plainest(&fits, tag).map(|model| model.parts.clone()).ok_or_else(|| {
        let names = Vec::from_iter(models.iter().map(|model| &*model.parts[0])).join(", ");
        format!("{} of its GGUF files are {tag}; after a colon, give one of: {names}", fits.len())
    })
}

fn best_fits<'a>(models: &'a [Candidate], tag: &str) -> Vec<&'a Candidate> {
    let tag = tag.to_lowercase();
    let Some(best) = models.iter().filter_map(|model| model.misfit(&tag)).min() else { return Vec::new() };
    models.iter().filter(|model| model.misfit(&tag) == Some(best)).collect()
}

/// The one that the others are variants of: `m-UD-Q4_K_M` is one of `m-Q4_K_M`, and so is the same file in parts.
fn plainest<'a>(fits: &[&'a Candidate], tag: &str) -> Option<&'a Candidate> {
    let shortest = fits.iter().min_by_key(|model| (model.stem.len(), model.parts.len()))?;
    let variant =
        shortest.stem.strip_suffix(&tag.to_lowercase()).map(|start| format!("{start}ud-{tag}").to_lowercase());
    let is_variant = |model: &&Candidate| model.stem == shortest.stem || Some(&model.stem) == variant.as_ref();
    fits.iter().all(is_variant).then_some(*shortest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(files: &str, tag: Option<&str>) -> Result<String, String> {
        gguf_parts(&Vec::from_iter(files.split(' ').map(String::from)), tag).map(|parts| parts.join(" "))
    }

    #[test]
    fn a_tag_picks_the_model_and_not_what_goes_with_it() {
        let sidecars = "mtp-m-Q8_0.gguf dflash-m-Q8_0.gguf m-eagle3-Q8_0.gguf DSpark-m-Q8_0.gguf imatrix-Q8_0.gguf \
            m-MMPROJ-Q8_0.gguf";
        assert_eq!(chosen(sidecars, Some("Q8_0")).unwrap_err(), "it has no GGUF file of a model");
        for (files, tag, right) in [
            ("m-Q8_0.gguf m-MTP-Q8_0.gguf", "q8_0", "m-Q8_0.gguf"),
            ("m-MTP-Q8_0.gguf", "Q8_0", "m-MTP-Q8_0.gguf"),
            ("mtp-too/m.q8_0.GGUF", "Q8_0", "mtp-too/m.q8_0.GGUF"),
            ("m-Q8_0.gguf", "MTP-m-Q8_0.gguf", "mtp-m-Q8_0.gguf"),
            ("m-BF16.gguf m-F16.gguf", "F16", "m-F16.gguf"),
            ("m-Q2_K_L.gguf m-Q2_K-imat.gguf", "Q2_K", "m-Q2_K-imat.gguf"),
            ("m-UD-Q4_K_M.gguf m-Q4_K_M.gguf", "Q4_K_M", "m-Q4_K_M.gguf"),
            ("m-UD-Q4_K_M.gguf m-Q4_K_M.gguf", "UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
            ("m-q8_0-00001-of-00002.gguf m-q8_0.gguf", "Q8_0", "m-q8_0.gguf"),
            ("m-q8_0-00002-of-00002.gguf", "Q8_0", "m-q8_0-00001-of-00002.gguf m-q8_0-00002-of-00002.gguf"),
        ] {
            assert_eq!(chosen(&format!("{sidecars} {files}"), Some(tag)).as_deref(), Ok(right));
        }
        assert!(chosen("m-Q8_0.gguf m-chat-Q8_0.gguf", Some("Q8_0")).unwrap_err().starts_with("2 of its GGUF files"));
    }

    #[test]
    fn with_no_tag_it_is_q4_k_m_or_else_q8_0_or_else_the_first() {
        assert_eq!(chosen("m-F16.gguf m-Q8_0.gguf m-q4_k_m.gguf", None).unwrap(), "m-q4_k_m.gguf");
        assert_eq!(chosen("m-F16.gguf m-Q8_0.gguf mtp-m-Q4_K_M.gguf", None).unwrap(), "m-Q8_0.gguf");
        assert_eq!(chosen("m.i1-Q4_K_M.gguf m.Q4_K_M.gguf", None).unwrap(), "m.Q4_K_M.gguf");
        assert_eq!(chosen("README.md imatrix.gguf m-Q5_0.gguf m-F16.gguf", None).unwrap(), "m-F16.gguf");
    }
}

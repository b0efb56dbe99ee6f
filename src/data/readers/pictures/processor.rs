//! The `preprocessor_config.json` of `transformers`, which says how a model's images are preprocessed.

use serde_json::{Value, json};

use super::{MAX_SIZE, PicturePreparation};
use crate::Result;
use crate::io::Config;
use crate::models::Interpolation;

/// Indexed by Pillow's `resample` numbers.
const FILTERS: [Interpolation; 4] =
    [Interpolation::Nearest, Interpolation::Lanczos, Interpolation::Bilinear, Interpolation::Bicubic];

/// The defaults of each image processor class, by the prefix of its name. `square` says whether a bare `size` is both
/// sides, or the shorter.
const CLASSES: [(&str, &str); 4] = [
    ("ViT", r#"{"square": true, "resample": 2}"#),
    ("DeiT", r#"{"square": true, "resample": 3, "size": 256, "do_center_crop": true}"#),
    ("Bit", CLIP_DEFAULTS),
    ("CLIP", CLIP_DEFAULTS),
];
const CLIP_DEFAULTS: &str = r#"{"resample": 3, "do_center_crop": true,
    "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}"#;

fn with_defaults(config: &Config) -> Result<Config> {
    let class = config.get::<String>("image_processor_type")?.or(config.get("feature_extractor_type")?);
    let class = class.unwrap_or("ViT".into());
    // `ImageProcessor` or `FeatureExtractor` may follow the prefix.
    let is_prefix =
        |name: &str| class.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(['I', 'F']));
    let found = CLASSES.iter().find(|(name, _)| is_prefix(name));
    let (_, defaults) = found.ok_or_else(|| config.error(format_args!("{class} is not supported")))?;
    config.with_defaults(defaults)
}

impl PicturePreparation {
    /// The name of the file in which `transformers` keeps an image processor's settings.
    pub const FILE: &str = "preprocessor_config.json";

    /// The preprocessing that a `preprocessor_config.json` describes, for a model with these `classes`.
    pub fn of_processor(config: &Config, classes: &[String]) -> Result<Self> {
        let config = &with_defaults(config)?;
        for key in ["do_resize", "do_rescale"] {
            config.only(key, &[json!(true)])?;
        }
        if config.get::<f64>("rescale_factor")?.is_some_and(|factor| (factor * 255.0 - 1.0).abs() > 1e-6) {
            return Err(config.error("rescale_factor is not 1/255, which alone is supported"));
        }
        let side = |key: &str| {
            let given = config.entries.get(key).unwrap_or(&Value::Null);
            let square = given.get("height").filter(|height| Some(*height) == given.get("width"));
            let side = square.or(given.get("shortest_edge")).unwrap_or(given).as_u64().map(|side| side as usize);
            let side = if given.is_null() { Some(224) } else { side.filter(|side| (1..=MAX_SIZE).contains(side)) };
            side.ok_or_else(|| {
                config.error(format_args!("{key} is {given}, and only a square of up to {MAX_SIZE} is supported"))
            })
        };
        let scaled = side("size")?;
        let crops = config.flag("do_center_crop")?;
        let size = if crops { side("crop_size")? } else { scaled };
        let squeezes = match config.entries.get("size") {
            Some(Value::Object(sides)) => !sides.contains_key("shortest_edge"),
            _ => config.flag("square")?,
        };
        if size > scaled || !(squeezes || crops) {
            return Err(config
                .error("its size and crop_size do not give a square from within the image, which is not supported"));
        }
        let per_channel = |key: &str, otherwise: f64| match config.get("do_normalize")? {
            Some(false) => Ok([otherwise; 3]),
            _ => config.get(key).map(|given| given.unwrap_or([0.5; 3])),
        };
        let mean = per_channel("image_mean", 0.0)?;
        let std = per_channel("image_std", 1.0)?;
        let interpolation = FILTERS.get(config.need::<usize>("resample")?).filter(|_| std.iter().all(|&std| std > 0.0));
        let interpolation =
            *interpolation.ok_or_else(|| config.error("resample must be from 0 to 3, and image_std above 0"))?;
        // The extra quarter keeps the quotient from rounding down.
        let crop = size as f64 / (scaled as f64 + 0.25);
        Ok(Self {
            classes: classes.to_vec(),
            size,
            crop,
            mean,
            std,
            augment: true,
            mirror: false,
            interpolation,
            squeezes,
            scales_whole: true,
        })
    }

    /// Writes the image size into a `preprocessor_config.json`, for the programs that will load the model.
    pub(crate) fn describe_in(&self, config: &mut Config) {
        let square = |side: usize| json!({ "height": side, "width": side });
        let scaled = (self.size as f64 / self.crop) as usize;
        config.set("size", if self.squeezes { square(scaled) } else { json!({ "shortest_edge": scaled }) });
        if config.entries.contains_key("crop_size") || scaled > self.size || !self.squeezes {
            config.set("crop_size", square(self.size));
        }
    }
}

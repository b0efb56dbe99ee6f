//! The ResNet family, with the parameter names and files of `timm`.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::io::{self, Config};
use crate::models::unsupported_model;
use crate::nn::{BatchNorm, Conv2d, Layer, Linear, Module, Sequential, Visitor, Weights, module};
use crate::{ConvOptions, Device, Error, PoolOptions, Result, Tensor};
use BlockKind::{Basic, Bottleneck};

const STEM_CHANNELS: usize = 64;
/// The `model_args` of `timm` that do not change what a trained model computes.
const HARMLESS_ARGUMENTS: [&str; 5] =
    ["num_classes", "zero_init_last", "drop_rate", "drop_path_rate", "drop_block_rate"];

#[derive(Clone, Copy)]
enum BlockKind {
    /// Two 3×3 convolutions.
    Basic,
    /// A 3×3 convolution between two 1×1s. In the first stage it has `groups` of `width` channels.
    Bottleneck { groups: usize, width: usize },
}

#[derive(Clone, Copy)]
struct Variant {
    name: &'static str,
    block: BlockKind,
    /// The number of blocks in each stage.
    depths: [usize; 4],
}

const VARIANTS: [Variant; 12] = [
    Variant { name: "resnet18", block: Basic, depths: [2, 2, 2, 2] },
    Variant { name: "resnet34", block: Basic, depths: [3, 4, 6, 3] },
    Variant { name: "resnet26", block: Bottleneck { groups: 1, width: 64 }, depths: [2, 2, 2, 2] },
    Variant { name: "resnet50", block: Bottleneck { groups: 1, width: 64 }, depths: [3, 4, 6, 3] },
    Variant { name: "resnet101", block: Bottleneck { groups: 1, width: 64 }, depths: [3, 4, 23, 3] },
    Variant { name: "resnet152", block: Bottleneck { groups: 1, width: 64 }, depths: [3, 8, 36, 3] },
    Variant { name: "wide_resnet50_2", block: Bottleneck { groups: 1, width: 128 }, depths: [3, 4, 6, 3] },
    Variant { name: "wide_resnet101_2", block: Bottleneck { groups: 1, width: 128 }, depths: [3, 4, 23, 3] },
    Variant { name: "resnext50_32x4d", block: Bottleneck { groups: 32, width: 4 }, depths: [3, 4, 6, 3] },
    Variant { name: "resnext101_32x4d", block: Bottleneck { groups: 32, width: 4 }, depths: [3, 4, 23, 3] },
    Variant { name: "resnext101_32x8d", block: Bottleneck { groups: 32, width: 8 }, depths: [3, 4, 23, 3] },
    Variant { name: "resnext101_64x4d", block: Bottleneck { groups: 64, width: 4 }, depths: [3, 4, 23, 3] },
];

fn find_variant(architecture: &str) -> Result<Variant, String> {
    VARIANTS.into_iter().find(|variant| variant.name == architecture).ok_or_else(|| {
        let names = VARIANTS.map(|variant| variant.name).join(", ");
        format!("the architecture {architecture} is not supported; these are: {names}")
    })
}

/// Which [`ResNet`] a model is, and how images are preprocessed for it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ResNetConfig {
    /// `timm`'s name for it, such as `resnet18`, `wide_resnet50_2` or `resnext50_32x4d`.
    pub architecture: String,
    /// The number of logits.
    pub classes: usize,
    /// The classes' names, or none.
    pub class_names: Vec<String>,
    /// The side of the square images that it was trained on. It takes any size.
    pub image_size: usize,
    /// The share of an image's shorter side that the centre crop keeps, in evaluation.
    pub crop: f64,
    /// What is subtracted from red, green and blue, once they run from 0 to 1.
    pub mean: [f64; 3],
    /// What they are then divided by.
    pub std: [f64; 3],
    /// How images are resized.
    pub interpolation: Interpolation,
}

/// A way to resize an image, as Pillow names it.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it")]
pub enum Interpolation {
    Nearest,
    Bilinear,
    #[default]
    Bicubic,
    Lanczos,
}

impl ResNetConfig {
    /// An architecture with `classes` logits, for images that are prepared as ImageNet's usually are.
    pub fn new(architecture: &str, classes: usize) -> Self {
        Self {
            architecture: architecture.to_owned(),
            classes,
            class_names: Vec::new(),
            image_size: 224,
            crop: 0.875,
            mean: [0.485, 0.456, 0.406],
            std: [0.229, 0.224, 0.225],
            interpolation: Interpolation::Bicubic,
        }
    }

    /// Reads the `config.json` that `timm` wrote in `folder`. A model that is not a plain ResNet is refused by name.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let config = Config::load(folder.as_ref().join(Config::FILE))?;
        let Some(architecture) = config.get::<String>("architecture")? else {
            return Err(unsupported_model(&config, "a timm model such as timm/resnet18.a1_in1k"));
        };
        find_variant(&architecture).map_err(|cause| config.error(cause))?;
        let arguments = config.section("model_args")?;
        let preprocessing = config.section("pretrained_cfg")?;
        for key in arguments.entries.keys().filter(|key| !HARMLESS_ARGUMENTS.contains(&key.as_str())) {
            match key.as_str() {
                "in_chans" => arguments.only(key, &[json!(3)]),
                "global_pool" => arguments.only(key, &[json!("avg")]),
                _ => arguments.only(key, &[]),
            }?;
        }
        config.only("global_pool", &[json!("avg")])?;
        let crop: f64 = preprocessing.need("crop_pct")?;
        let mean = preprocessing.need("mean")?;
        let std: [f64; 3] = preprocessing.need("std")?;
        let input_size: [usize; 3] = preprocessing.need("input_size")?;
        let [3, image_size @ (1..), _] = input_size else {
            return Err(config.error(format_args!("input_size is {input_size:?}, which is not that of a colour image")));
        };
        if !(0.1..=1.0).contains(&crop) || std.iter().any(|&std| std <= 0.0) {
            return Err(config.error(format_args!("crop_pct {crop} must be from 0.1 to 1, and std {std:?} above 0")));
        }
        let classes = config.need("num_classes")?;
        let class_names = config.get("label_names")?.unwrap_or_default();
        preprocessing.only("crop_mode", &[json!("center")])?;
        let interpolation = preprocessing.get("interpolation")?.unwrap_or_default();
        Ok(Self { architecture, classes, class_names, image_size, crop, mean, std, interpolation })
    }

    fn save(&self, folder: &Path) -> Result<()> {
        let mut file = json!({
            "architecture": self.architecture,
            "num_classes": self.classes,
            "pretrained_cfg": {
                "input_size": [3, self.image_size, self.image_size], "crop_pct": self.crop, "crop_mode": "center",
                "interpolation": self.interpolation, "mean": self.mean, "std": self.std,
                "num_classes": self.classes, "first_conv": "conv1", "classifier": "fc",
            },
        });
        if !self.class_names.is_empty() {
            file["label_names"] = json!(self.class_names);
        }
        Config::parse(&file.to_string())?.save(io::path_to_write(folder, Config::FILE)?)
    }
}

/// A residual network, from images `[batch, 3, height, width]` to logits. Given f16, it computes in f16.
///
/// ```
/// use tilegrad::models::{ResNet, ResNetConfig};
/// use tilegrad::{Device, Tensor, nn::Layer};
///
/// let device = Device::cpu();
/// let model = ResNet::new(&ResNetConfig::new("resnet18", 10), &device)?;
/// assert_eq!(model.forward(&Tensor::randn([2, 3, 64, 64], &device)?)?.shape(), [2, 10]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    layer1: Sequential,
    layer2: Sequential,
    layer3: Sequential,
    layer4: Sequential,
    fc: Linear,
    config: ResNetConfig,
}
module!(ResNet { conv1, bn1, layer1, layer2, layer3, layer4, fc, .. });

impl ResNet {
    /// A model with random weights.
    pub fn new(config: &ResNetConfig, device: &Device) -> Result<Self> {
        let variant = find_variant(&config.architecture).map_err(|cause| Error::invalid("ResNet::new", cause))?;
        let mut channels = STEM_CHANNELS;
        let mut stage = |stage: usize| {
            let mut blocks = Sequential::new();
            for index in 0..variant.depths[stage] {
                let stride = if stage > 0 && index == 0 { 2 } else { 1 };
                let block = Block::new(variant.block, channels, 1 << stage, stride, device)?;
                channels = block.outputs;
                blocks = blocks.with(block);
            }
            Ok::<_, Error>(blocks)
        };
        Ok(Self {
            conv1: conv(3, STEM_CHANNELS, 7, ConvOptions::new().stride(2), device)?,
            bn1: BatchNorm::new(STEM_CHANNELS, device)?,
            layer1: stage(0)?,
            layer2: stage(1)?,
            layer3: stage(2)?,
            layer4: stage(3)?,
            fc: Linear::new(channels, config.classes, device)?,
            config: config.clone(),
        })
    }

    /// Reads `config.json` and `model.safetensors`, as `timm` writes them. The model is in evaluation mode.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let config = ResNetConfig::load(&folder)?;
        let weights = Weights::open(&folder)?;
        let model = Self::new(&config, device)?;
        weights.load_into(&model)?;
        model.set_training(false);
        Ok(model)
    }

    /// Writes the files that [`load`](Self::load) and `timm` read.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.config.save(folder.as_ref())?;
        Weights::save(folder, Weights::FILE, &self.state_dict())
    }

    /// The same network with a random head, for the classes and images of `config`, which must have its architecture.
    pub fn with_new_head(self, config: &ResNetConfig) -> Result<Self> {
        let own = &self.config.architecture;
        let given = &config.architecture;
        if own != given {
            return Err(Error::invalid("ResNet::with_new_head", format_args!("this is a {own}, not a {given}")));
        }
        let weight = self.fc.weight.value();
        Ok(Self {
            fc: Linear::new(weight.shape()[1], config.classes, weight.device())?,
            config: config.clone(),
            ..self
        })
    }

    /// What the model was made from.
    pub fn config(&self) -> &ResNetConfig {
        &self.config
    }

    /// The last layer, from [`features`](Self::features) to logits.
    pub fn head(&self) -> &Linear {
        &self.fc
    }

    /// What the head is given: the mean of each of the last stage's channels, `[batch, channels]`.
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        let x = self.bn1.forward(&self.conv1.forward(images)?)?.relu()?;
        let mut x = x.max_pool2d(PoolOptions::new(3).stride(2).padding(1))?;
        for stage in [&self.layer1, &self.layer2, &self.layer3, &self.layer4] {
            x = stage.forward(&x)?;
        }
        x.mean([2, 3])
    }
}

impl Layer for ResNet {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        self.fc.forward(&self.features(images)?)
    }
}

/// A convolution that keeps an image's size, but for its stride. Batch norm follows, so it needs no bias.
fn conv(inputs: usize, outputs: usize, size: usize, options: ConvOptions, device: &Device) -> Result<Conv2d> {
    Ok(Conv2d::new(inputs, outputs, size, options.padding(size / 2), device)?.without_bias())
}

/// A residual block: convolutions with their norms, whose result is added to their input.
struct Block {
    steps: Vec<(Conv2d, BatchNorm)>,
    /// Gives the input the result's shape, where they differ.
    downsample: Option<Sequential>,
    outputs: usize,
}

impl Block {
    /// `scale` is how many times wider the block's stage is than the first.
    fn new(kind: BlockKind, inputs: usize, scale: usize, stride: usize, device: &Device) -> Result<Self> {
        let plain = ConvOptions::new();
        let strided = ConvOptions::new().stride(stride);
        let step = |inputs, outputs, size, options| {
            Ok::<_, Error>((conv(inputs, outputs, size, options, device)?, BatchNorm::new(outputs, device)?))
        };
        let (steps, outputs) = match kind {
            Basic => {
                let outputs = STEM_CHANNELS * scale;
                (vec![step(inputs, outputs, 3, strided)?, step(outputs, outputs, 3, plain)?], outputs)
            }
            Bottleneck { groups, width } => {
                let inner = groups * width * scale;
                let outputs = 4 * STEM_CHANNELS * scale;
                let narrow = step(inputs, inner, 1, plain)?;
                let mix = step(inner, inner, 3, strided.groups(groups))?;
                (vec![narrow, mix, step(inner, outputs, 1, plain)?], outputs)
            }
        };
        let mut downsample = None;
        if stride > 1 || inputs != outputs {
            let (conv, norm) = step(inputs, outputs, 1, strided)?;
            downsample = Some(Sequential::new().with(conv).with(norm));
        }
        Ok(Self { steps, downsample, outputs })
    }
}

impl Module for Block {
    fn visit(&self, visitor: &mut Visitor) {
        for (number, (conv, norm)) in (1..).zip(&self.steps) {
            visitor.child(format_args!("conv{number}"), conv);
            visitor.child(format_args!("bn{number}"), norm);
        }
        visitor.child("downsample", &self.downsample);
    }
}

impl Layer for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let mut y = x.clone();
        for (place, (conv, norm)) in self.steps.iter().enumerate() {
            if place > 0 {
                y = y.relu()?;
            }
            y = norm.forward(&conv.forward(&y)?)?;
        }
        match &self.downsample {
            Some(downsample) => y.add(downsample.forward(x)?)?.relu(),
            None => y.add(x)?.relu(),
        }
    }
}

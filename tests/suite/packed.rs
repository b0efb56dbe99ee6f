//! Weights that are stored in a format, against what `gguf` and `bitsandbytes` decode and against plain tensors.

use std::collections::BTreeMap;

use tilegrad::nn::{Embedding, Layer, Linear, Lora, LoraOptions, Merged, Module, Placement, Weights};
use tilegrad::{AdapterClass, DType, Device, DeviceOptions, Format, Param, Result, Tensor, checkpoint_on_host, io};

use crate::devices::{dry_run, gpu, on_every_tiling, open, open_both, with_policy};
use crate::outcomes::{assert_fails, assert_within};

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/files");

/// A layer of each format, with the values that it should hold.
fn recorded(device: &Device) -> Result<Vec<(Linear, Tensor)>> {
    let decoded = io::load_safetensors(format!("{FILES}/formats_decoded.safetensors"), device)?;
    let mut layers = Vec::new();
    for file in ["formats.gguf", "nf4.safetensors"] {
        let weights = Weights::open(format!("{FILES}/{file}"))?;
        let layer = |(name, shape): (&str, &[usize])| {
            Ok((name.to_owned(), Linear::from_weights(&Tensor::zeros(shape, device)?, None)?))
        };
        let own: BTreeMap<String, Linear> = weights.shapes().map(layer).collect::<Result<_>>()?;
        let weights = weights.renamed(|name| Some(format!("{name}.weight")))?;
        weights.load_placed(&own, |_, _, format| Placement { format, ..Placement::default() })?;
        for (name, layer) in own {
            assert_eq!(layer.weight.format(), Some(name.parse()?));
            layers.push((layer, decoded[&name].clone()));
        }
    }
    assert_eq!(layers.len(), Format::all().count());
    Ok(layers)
}

fn every_format_decodes_exactly_and_multiplies(device: &Device) -> Result<()> {
    for (layer, decoded) in recorded(device)? {
        let what = format!("{:?}", layer.weight.format());
        assert_within(&layer.weight.value(), &decoded, 0.0, &what);
        let x = Tensor::randn([1, 512], device)?;
        let weights = decoded.to_vec::<f32>()?;
        let inputs = x.to_vec::<f32>()?;
        let sum = |row: &[f32]| row.iter().zip(&inputs).map(|(&w, &x)| f64::from(w) * f64::from(x)).sum::<f64>();
        assert_within(
            &layer.forward(&x)?,
            &Tensor::new([Vec::from_iter(weights.chunks(512).map(sum))], device)?,
            2e-4,
            &what,
        );
    }
    Ok(())
}
on_every_tiling!(every_format_decodes_exactly_and_multiplies);

/// The output, and the gradients of the input and of an adapter.
fn results(layer: &Linear, x: &Tensor, adapts: bool) -> Result<Vec<Tensor>> {
    let lora = adapts.then(|| Lora::attach(&Named(layer), LoraOptions::new(2))).transpose()?;
    let adapters = lora.iter().flat_map(Module::parameters).collect::<Vec<_>>();
    for param in &adapters {
        let len = param.shape().iter().product::<usize>();
        param
            .set(&Tensor::arange(0, len, 1, x.device())?.cast(DType::F32)?.sin()?.mul(0.1)?.reshape(param.shape())?)?;
    }
    let x = x.with_grad()?;
    let y = layer.forward(&x)?;
    let gradients = y.cast(DType::F32)?.sin()?.sum(..)?.backward()?;
    let by_adapters = adapters.iter().map(|param| gradients.get(param).unwrap().clone());
    Ok([y, gradients.wrt(&x).unwrap().clone()].into_iter().chain(by_adapters).collect())
}

struct Named<'a>(&'a Linear);

impl Module for Named<'_> {
    fn visit(&self, visitor: &mut tilegrad::nn::Visitor) {
        visitor.child("layer", self.0);
    }
}

#[test]
fn a_packed_layer_and_its_adapter_equal_the_expanded_one_in_any_number_of_slabs() -> Result<()> {
    let poor = open(&DeviceOptions::new().constrained(true));
    let cases = [
        (Device::cpu(), DType::F32, 3, false),
        (Device::cpu(), DType::F16, 40, false),
        (gpu(), DType::F32, 40, true),
        (with_policy(AdapterClass::Nvidia), DType::F16, 5, false),
        // Its bindings cut the matrix into two slabs.
        (poor.clone(), DType::F32, 3, true),
        (poor, DType::F32, 40, false),
    ];
    for (device, dtype, rows, on_host) in cases {
        for adapts in [false, true] {
            let packed = Linear::new(256, 301, &device)?;
            packed.weight.pack(Format::Q4_K)?;
            if on_host {
                packed.weight.keep_on_host()?;
            }
            let plain = Linear::from_weights(&packed.weight.value(), packed.bias.as_ref().map(Param::value).as_ref())?;
            let x = Tensor::randn([1, rows, 256], &device)?.cast(dtype)?;
            for (ours, expected) in results(&packed, &x, adapts)?.iter().zip(results(&plain, &x, adapts)?) {
                let size = expected.abs()?.max(..)?.item::<f32>()?;
                assert_within(
                    ours,
                    &expected,
                    size * if dtype == DType::F16 { 1e-2 } else { 1e-5 },
                    &format!("{rows} rows"),
                );
            }
            let [ours, expected] =
                [&packed, &plain].map(|layer| Merged::all(&Named(layer)).unwrap()[1].rows(250..290).unwrap());
            assert_within(&ours, &expected, 0.0, "merged rows");
        }
    }
    Ok(())
}

#[test]
fn a_packed_table_gives_its_rows_and_checks_its_indices() -> Result<()> {
    for device in [Device::cpu(), open(&DeviceOptions::new().constrained(true))] {
        let table = Embedding::new(1500, 64, &device)?;
        table.weight.pack(Format::Q8_0)?;
        let whole = table.weight.value().to_vec::<f32>()?;
        let indices = [1499, 0, 7, 1000, 7, 750];
        let expected = Tensor::from_slice(&indices.map(|at| &whole[at * 64..][..64]).concat(), [1, 6, 64], &device)?;
        assert_within(&table.forward(&Tensor::new([indices], &device)?)?, &expected, 0.0, "rows");
        assert_fails(table.forward(&Tensor::new([1500], &device)?), "out of range");
        assert!(!table.weight.is_trainable());
        table.weight.set(&table.weight.value())?;
        assert!(table.weight.is_trainable() && table.weight.format().is_none());
    }
    Ok(())
}

#[test]
fn a_table_on_the_host_sends_only_the_rows_that_are_looked_up() -> Result<()> {
    let device = Device::cpu();
    for (layer, decoded) in recorded(&device)? {
        let mut table = Embedding::unloaded(2, 512, DType::F32, &device)?;
        table.weight = layer.weight;
        table.weight.keep_on_host()?;
        let indices = Tensor::new([1, 0, 1], &device)?;
        assert_within(
            &table.forward(&indices)?,
            &decoded.take(0, &indices)?,
            0.0,
            &format!("{:?}", table.weight.format()),
        );
    }

    // Its bindings cut the table into several slabs.
    let device = open(&DeviceOptions::new().constrained(true));
    let table = Embedding::new(3000, 64, &device)?;
    table.weight.pack(Format::Q5_0)?;
    let whole = table.weight.value();
    table.weight.keep_on_host()?;
    let given = Tensor::new([2999, 0, 7, 1500, 7, 750], &device)?;
    for indices in [given.clone(), given.div(2)?.cast(DType::I32)?] {
        let expected = whole.take(0, &indices)?;
        expected.eval()?;
        let before = device.counters().uploaded_bytes;
        assert_within(&table.forward(&indices)?, &expected, 0.0, "rows");
        assert!(device.counters().uploaded_bytes - before < 2048, "{:?}", device.counters());
    }
    assert_within(&table.weight.rows(700..2100)?, &whole.slice(0, 700..2100)?, 0.0, "a range");
    assert_fails(table.forward(&given.add(1)?), "out of range");
    Ok(())
}

#[test]
fn rounding_stays_within_a_formats_step_and_refuses_what_it_cannot_hold() -> Result<()> {
    let mut weights = Tensor::randn([1 << 14], &Device::cpu())?.to_vec::<f32>()?;
    weights[..256].fill(0.0);
    weights[256..512].fill(-0.75);
    // The root mean square error of a uniform grid of so many bits over 32 normal values, with a little to spare.
    for (format, most) in [(Format::Q8_0, 0.006), (Format::Q5_0, 0.045), (Format::Q4_K, 0.075), (Format::BF16, 0.002)] {
        let rounded = format.decode(&format.encode(&weights)?)?;
        let error =
            (weights.iter().zip(&rounded).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / weights.len() as f32).sqrt();
        assert!(error < most && rounded[0] == 0.0 && (rounded[300] + 0.75).abs() < 2e-3, "{format}: {error}");
    }
    assert_fails(Format::Q8_0.encode(&[f32::NAN; 32]), "past the range");
    assert_fails(Format::Q6_K.encode(&weights), "read but not written");
    assert_fails(Linear::new(48, 4, &Device::cpu())?.weight.pack(Format::Q8_0), "cannot hold 4 rows of 48");
    Ok(())
}

#[test]
fn nothing_expanded_is_kept_and_a_matrix_may_be_larger_than_a_buffer() -> Result<()> {
    const MIB: u64 = 1 << 20;
    let device = dry_run(AdapterClass::Amd);
    let layer = Linear::from_weights(&Tensor::zeros([152_064, 5120], &device)?, None)?;
    layer.weight.pack(Format::Q4_K)?;
    let x = Tensor::randn([64, 5120], &device)?.with_grad()?;
    let y = layer.forward(&x)?;
    y.eval()?;
    assert!(device.counters().live_bytes < 480 * MIB, "{:?}", device.counters());
    y.sum(..)?.backward()?.wrt(&x).unwrap().eval()?;
    assert!(device.counters().peak_bytes < 800 * MIB, "{:?}", device.counters());
    assert_fails(layer.weight.value_as(DType::F32), "limit");
    Ok(())
}

#[test]
fn stages_and_inputs_on_the_host_change_no_gradient() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let weight = Param::new(&Tensor::new([0.5, -1.5], &device)?);
        let x = Tensor::new([1.0, 2.0], &device)?.with_grad()?;
        let own = weight.clone();
        let y = checkpoint_on_host(&[&x.mul(weight.value())?], move |x| x[0].square()?.mul(own.value()))?.staged()?;
        assert_eq!(device.counters().host_bytes, 8);
        // The sum of x² w³.
        let gradients = y.sum(..)?.backward()?;
        assert_eq!(gradients.get(&weight).unwrap().to_vec::<f32>()?, [0.75, 27.0]);
        assert_eq!(gradients.wrt(&x).unwrap().to_vec::<f32>()?, [0.25, -13.5]);
        assert_eq!(device.counters().host_bytes, 0);
    }
    Ok(())
}

/// Both directions, for these numbers of rows, against the recorded weights.
fn check_products(formats: impl Fn(Format) -> bool, counts: &[usize], dtype: DType, device: &Device) -> Result<()> {
    let cpu = Device::cpu();
    for (layer, decoded) in recorded(device)?.iter().filter(|(layer, _)| layer.weight.format().is_some_and(&formats)) {
        let decoded = decoded.to_device(&cpu)?;
        for &rows in counts {
            let x = Tensor::randn([rows, 512], device)?.cast(dtype)?.with_grad()?;
            let dy = Tensor::randn([rows, decoded.size(0)?], device)?.cast(dtype)?;
            let on_cpu = |x: &Tensor| x.detach().to_device(&cpu)?.cast(DType::F32);
            let y = on_cpu(&x)?.matmul(&decoded.t()?)?;
            let dx = on_cpu(&dy)?.matmul(&decoded)?;
            let our_dx = layer.forward(&x)?.mul(&dy)?.sum(..)?.backward()?.wrt(&x).unwrap().clone();
            for (ours, expected) in [(layer.forward(&x.detach())?, y), (our_dx, dx)] {
                let size = expected.abs()?.max(..)?.item::<f32>()?;
                let tolerance = size * if dtype == DType::F16 { 4e-3 } else { 1e-5 };
                assert_within(
                    &on_cpu(&ours)?,
                    &expected,
                    tolerance,
                    &format!("{:?}, {rows} rows", layer.weight.format()),
                );
            }
        }
    }
    Ok(())
}

#[test]
fn every_format_multiplies_a_few_rows_on_the_cpu() -> Result<()> {
    check_products(|_| true, &[2, 3, 9, 13, 31, 64], DType::F32, &Device::cpu())
}

#[test]
fn every_format_is_dequantised_inside_the_tile() -> Result<()> {
    let device = with_policy(AdapterClass::Nvidia);
    check_products(|_| true, &[37], DType::F32, &device)?;
    let usual = |format| [Format::Q4_K, Format::Q6_K, Format::NF4_BF16].contains(&format);
    check_products(usual, &[3, 8], DType::F32, &device)?;
    check_products(usual, &[70], DType::F16, &device)?;
    check_products(usual, &[70], DType::F16, &with_policy(AdapterClass::Amd))
}

#[test]
fn a_tile_makes_no_scratch_copy_until_that_pays() -> Result<()> {
    let device = dry_run(AdapterClass::Amd);
    let layer = Linear::new(4096, 4096, &device)?;
    layer.weight.pack(Format::Q4_K)?;
    let dequantises_first = |rows: usize| {
        let x = Tensor::rand([rows, 4096], &device)?.cast(DType::F16)?;
        let (outcome, profile) = device.profile(|| layer.forward(&x)?.eval())?;
        outcome.map(|()| profile.to_string().contains("expand"))
    };
    assert!(!dequantises_first(1024)? && dequantises_first(8192)?);
    Ok(())
}

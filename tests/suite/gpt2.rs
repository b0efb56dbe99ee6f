//! GPT-2 at a small size: its cache, its sampling, its files and its memory.

use std::fs;

use serde_json::{Value, json};
use tilegrad::io::{load_safetensors, save_safetensors};
use tilegrad::models::{LanguageModel, Sampling};
use tilegrad::nn::{KvCache, Layer, Module, StateDict};
use tilegrad::{AttentionOptions, DType, Device, DeviceOptions, Result, Tensor, eval};

use crate::devices::{open, open_both};
use crate::outcomes::{assert_fails, assert_within};

/// A model of bytes with no dropout, from its layers, width, heads and context.
pub fn config([layers, width, heads, context]: [usize; 4]) -> Value {
    json!({
        "model_type": "gpt2", "vocab_size": 256, "n_layer": layers, "n_embd": width, "n_head": heads,
        "n_positions": context, "embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0, "eos_token_id": null,
    })
}

pub fn build(config: &Value, device: &Device) -> Result<LanguageModel> {
    LanguageModel::new(&config.to_string(), DType::F32, device)
}

fn small_config() -> Value {
    let mut config = config([2, 8, 2, 24]);
    config["vocab_size"] = json!(11);
    config
}

/// Its weights are large enough for every token to sway the logits.
fn small_model(config: &Value, device: &Device) -> Result<LanguageModel> {
    let model = build(config, device)?;
    device.set_seed(3);
    model.parameters().iter().try_for_each(|param| param.set(&param.value().randn_like()?.mul(0.5)?))?;
    eval(model.state_dict().values())?;
    Ok(model)
}

fn tokens(batch: usize, time: usize, device: &Device) -> Result<Tensor> {
    Tensor::from_slice(&(0..(batch * time) as i32).map(|at| at * at % 11).collect::<Vec<_>>(), [batch, time], device)
}

fn generate(model: &LanguageModel, count: usize, sampling: Sampling) -> Result<Vec<i32>> {
    model.generate(&[1, 2, 3], count, sampling)?.collect()
}

#[test]
fn the_cache_gives_the_logits_of_the_whole_sequence() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let model = small_model(&small_config(), &device)?;
        let tokens = tokens(2, 9, &device)?;
        let whole = model.forward(&tokens)?;
        let mut cache = KvCache::new(12);
        for part in [0..3, 3..4, 4..5, 5..9] {
            let logits = model.next_logits(&tokens.slice(1, part.clone())?, &mut cache)?;
            assert_within(&logits, &whole.select(1, part.end - 1)?, 1e-4, &format!("{part:?}"));
        }
        assert_fails(model.next_logits(&tokens, &mut cache), "18 tokens are past the cache's capacity, 12");
        assert_fails(
            model.next_logits(&tokens.slice(0, ..1)?.slice(1, ..1)?, &mut cache),
            "not made for this model and a batch of 1",
        );
    }
    Ok(())
}

#[test]
fn tokens_that_do_not_fit_in_memory_leave_the_cache_as_it_was() -> Result<()> {
    let mut config = small_config();
    config["n_positions"] = json!(512);
    // The MLP's activations alone then fill the budget, whether or not attention stores its scores.
    config["n_inner"] = json!(256);
    for device in open_both(&DeviceOptions::new().memory_budget(512 << 10)) {
        let model = small_model(&config, &device)?;
        let tokens = tokens(1, 512, &device)?;
        let mut cache = KvCache::new(512);
        assert_fails(model.next_logits(&tokens, &mut cache), "out of memory");
        drop(model.next_logits(&tokens.slice(1, ..3)?, &mut cache)?);
        assert_fails(model.next_logits(&tokens.slice(1, 3..)?, &mut cache), "out of memory");
        assert_eq!(cache.len(), 3);
        let logits = model.next_logits(&tokens.slice(1, 3..6)?, &mut cache)?;
        assert_within(&logits, &model.forward(&tokens.slice(1, ..6)?)?.select(1, -1)?, 1e-4, "after the failure");
    }
    Ok(())
}

#[test]
fn a_growing_cache_is_written_in_place_and_builds_nothing() -> Result<()> {
    let mut config = small_config();
    config["n_positions"] = json!(512);
    for device in open_both(&DeviceOptions::new()) {
        let model = small_model(&config, &device)?;
        let mut generation = model.generate(&[1, 2, 3], 500, Sampling::greedy())?;
        generation.by_ref().take(4).try_for_each(|token| token.map(drop))?;
        device.reset_peak_bytes();
        let early = device.counters();
        generation.by_ref().take(40).try_for_each(|token| token.map(drop))?;
        let late = device.counters();
        assert_eq!((late.pipelines_built, late.plans_built), (early.pipelines_built, early.plans_built));
        let one_layers_keys = 503 * 8 * 4;
        assert!(late.peak_bytes - early.live_bytes < one_layers_keys, "{early:?} {late:?}");
    }
    Ok(())
}

#[test]
fn greedy_generation_follows_the_logits_past_the_context_and_stops_at_the_end_token() -> Result<()> {
    let device = Device::cpu();
    let mut config = small_config();
    let model = small_model(&config, &device)?;
    let generated = generate(&model, 40, Sampling::greedy())?;
    let mut context = vec![1, 2, 3];
    assert_eq!(generated.len(), 40);
    for &token in &generated {
        if context.len() > 24 {
            context.drain(..13);
        }
        let logits = model.forward(&Tensor::from_slice(&context, [1, context.len()], &device)?)?;
        assert_eq!(logits.select(1, -1)?.argmax(-1)?.item::<i32>()?, token);
        context.push(token);
    }
    assert_eq!(generate(&model, 40, Sampling::temperature(5.0).top_k(1))?, generated);
    config["eos_token_id"] = json!(generated[0]);
    assert_eq!(generate(&small_model(&config, &device)?, 40, Sampling::greedy())?, generated[..1]);
    Ok(())
}

#[test]
fn a_full_context_keeps_its_start_and_a_cache_grows_with_its_tokens() -> Result<()> {
    let device = Device::cpu();
    let mut config = small_config();
    let model = small_model(&config, &device)?;
    let mut generation = model.generate(&[1, 2, 3], 30, Sampling::greedy())?.keeping(2);
    let mut context = vec![1, 2, 3];
    for token in generation.by_ref() {
        if context.len() > 24 {
            context.drain(2..14);
        }
        let logits = model.forward(&Tensor::from_slice(&context, [1, context.len()], &device)?)?;
        context.push(token?);
        assert_eq!(Some(&logits.select(1, -1)?.argmax(-1)?.item::<i32>()?), context.last());
    }
    assert_eq!(generation.dropped_tokens(), 12);

    config["n_positions"] = json!(600);
    let model = small_model(&config, &device)?;
    let tokens = tokens(1, 600, &device)?;
    let mut cache = KvCache::new(1 << 24);
    let before = device.counters().live_bytes;
    for part in [0..250, 250..257, 257..600] {
        let logits = model.next_logits(&tokens.slice(1, part.clone())?, &mut cache)?;
        assert_within(&logits, &model.forward(&tokens)?.select(1, part.end - 1)?, 1e-4, &format!("{part:?}"));
    }
    assert!(device.counters().live_bytes - before < 1 << 20);
    Ok(())
}

#[test]
fn samples_follow_the_seed_and_the_softmax_of_the_top_k() -> Result<()> {
    const DRAWS: usize = 1000;
    let device = Device::cpu();
    let model = small_model(&small_config(), &device)?;
    let sampling = Sampling::temperature(0.5).top_k(3);
    let (top, places) = model.forward(&Tensor::new([[1, 2, 3]], &device)?)?.select(1, -1)?.topk(-1, 3)?;
    let mut expected = [0.0; 11];
    for (place, share) in places.to_vec::<i32>()?.into_iter().zip(top.div(0.5)?.softmax(-1)?.to_vec::<f32>()?) {
        expected[place as usize] = share;
    }
    let mut seen = [0.0_f32; 11];
    for _ in 0..DRAWS {
        seen[generate(&model, 1, sampling)?[0] as usize] += 1.0 / DRAWS as f32;
    }
    let agree = |(seen, expected): (&f32, f32)| (seen - expected).abs() < 0.05 && (*seen == 0.0) == (expected == 0.0);
    assert!(seen.iter().zip(expected).all(agree), "{seen:?} {expected:?}");

    let seeded = |seed| {
        device.set_seed(seed);
        generate(&model, 20, sampling)
    };
    assert_eq!(seeded(1)?, seeded(1)?);
    assert_ne!(seeded(1)?, seeded(2)?);
    Ok(())
}

#[test]
fn a_saved_model_loads_in_either_published_layout() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let model = small_model(&small_config(), &device)?;
    let tokens = tokens(1, 5, &device)?;
    let loaded = || LanguageModel::load(folder.path(), DType::F32, &device)?.forward(&tokens)?.to_vec::<f32>();
    model.save(folder.path())?;
    assert_eq!(loaded()?, model.forward(&tokens)?.to_vec::<f32>()?);

    let path = folder.path().join("model.safetensors");
    let unprefixed = |(name, value): (String, Tensor)| (name.replace("transformer.", ""), value);
    let mut older: StateDict = load_safetensors(&path, &device)?.into_iter().map(unprefixed).collect();
    older.insert("h.0.attn.bias".into(), Tensor::ones([1, 1, 24, 24], &device)?);
    older.insert("lm_head.weight".into(), older["wte.weight"].clone());
    save_safetensors(&path, &older)?;
    assert_eq!(loaded()?, model.forward(&tokens)?.to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_failed_save_leaves_the_older_model_whole() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let older = small_model(&small_config(), &device)?;
    let tokens = tokens(1, 5, &device)?;
    older.save(folder.path())?;

    let mut config = small_config();
    config["n_layer"] = json!(1);
    let newer = small_model(&config, &device)?;
    let embedding = &newer.parameters()[0];
    // Indices made on the device are checked only when the weights are read.
    embedding.set(&embedding.value().take(0, &Tensor::arange(1, 12, 1, &device)?.add(1)?)?)?;
    assert_fails(newer.save(folder.path()), "out of range");
    let loaded = LanguageModel::load(folder.path(), DType::F32, &device)?;
    assert_eq!(loaded.forward(&tokens)?.to_vec::<f32>()?, older.forward(&tokens)?.to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_bad_folder_or_prompt_names_the_cause() -> Result<()> {
    let device = Device::cpu();
    let folder = tempfile::tempdir().unwrap();
    let model = small_model(&small_config(), &device)?;
    let load = || LanguageModel::load(folder.path(), DType::F32, &device);
    assert_fails(load(), "config.json");
    model.save(folder.path())?;
    let config = folder.path().join("config.json");
    let weights = folder.path().join("model.safetensors");
    let text = fs::read_to_string(&config).unwrap();
    for (from, to, cause) in [
        ("\"gpt2\"", "\"t5\"", "the architecture is \"t5\""),
        ("\"n_layer\": 2", "\"n_layer\": 3", "missing: transformer.h.2.attn.c_attn.bias"),
        ("\"n_layer\": 2", "\"n_layer\": 4000000000", "n_layer is 4000000000, and at most 4096"),
        ("\"n_head\": 2", "\"n_head\": 3", "width 8 does not divide into 3 heads"),
        ("{", "{\"activation_function\": \"relu\",", "activation_function is \"relu\""),
        ("}", "", "config.json: this is damaged or cut short"),
    ] {
        fs::write(&config, text.replace(from, to)).unwrap();
        assert_fails(load(), cause);
    }
    fs::write(&config, text).unwrap();
    let bytes = fs::read(&weights).unwrap();
    fs::write(&weights, &bytes[..bytes.len() - 100]).unwrap();
    assert_fails(load(), "cut short");

    assert_fails(model.generate(&[], 1, Sampling::greedy()), "the prompt is empty");
    assert_fails(model.generate(&[0; 25], 1, Sampling::greedy()), "25 tokens are past the context length, 24");
    assert_fails(model.generate(&[0], 1, Sampling::temperature(-1.0)), "`temperature` must be 0 or more");
    assert_fails(model.generate(&[11], 1, Sampling::greedy())?.next().unwrap(), "index 11 is out of range");
    assert_fails(model.forward(&tokens(1, 25, &device)?), "25 tokens are past the context length, 24");
    Ok(())
}

/// The most that `work` holds beyond what is live before it.
fn peak_of(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    device.synchronize()?;
    device.reset_peak_bytes();
    let before = device.counters().live_bytes;
    work()?;
    device.synchronize()?;
    Ok((device.counters().peak_bytes - before) as f64)
}

#[test]
fn attention_memory_is_linear_in_the_length() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let peaks = |time: usize| -> Result<[f64; 2]> {
            let draw = || Tensor::randn([1, 2, time, 32], &device)?.with_grad();
            let [queries, keys, values] = [draw()?, draw()?, draw()?];
            eval([&queries, &keys, &values])?;
            let attend = || queries.attention(&keys, &values, AttentionOptions::new().causal(true));
            let backward = || {
                let gradients = attend()?.square()?.sum(..)?.backward()?;
                eval([&queries, &keys, &values].map(|input| gradients.wrt(input).unwrap()))
            };
            Ok([peak_of(&device, || attend()?.eval())?, peak_of(&device, backward)?])
        };
        let short = peaks(256)?;
        let long = peaks(2560)?;
        println!("{device}: forward and backward take {short:?} bytes at 256 tokens, and {long:?} at 2,560");
        // Ten times the length: a matrix of scores would take a hundred times the memory.
        assert!(long[0] < 15.0 * short[0] && long[1] < 15.0 * short[1]);
    }
    Ok(())
}

#[test]
#[ignore = "builds every shader of the tiny model in both precisions; .ci/gpt2 runs it"]
fn f16_activations_take_at_most_65_percent_of_the_memory() -> Result<()> {
    let device = open(&DeviceOptions::new());
    let activations = |dtype: DType| -> Result<f64> {
        let model = build(&config([4, 128, 4, 128]), &device)?.with_activations(dtype)?;
        let peak = |rows: usize| {
            let tokens = tokens(rows, 128, &device)?;
            peak_of(&device, || {
                let gradients = model.forward(&tokens)?.cross_entropy(&tokens)?.backward()?;
                eval(model.parameters().iter().filter_map(|param| gradients.get(param)))
            })
        };
        // Activations are what grows with the batch; the weights' gradients and f16 copies do not.
        Ok(peak(8)? - peak(4)?)
    };
    let full = activations(DType::F32)?;
    let half = activations(DType::F16)?;
    println!("four examples take {full} bytes in f32, and {half} in f16");
    assert!(half <= 0.65 * full);
    Ok(())
}

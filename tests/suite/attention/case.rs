//! A call of attention as plain data, and its answer from loops in f64.

use tilegrad::{AttentionOptions, DType, Device, Result, Tensor, TokenTree, eval, f16, no_grad};

const SEED: u64 = 7;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub dtype: DType,
    pub batch: usize,
    pub key_heads: usize,
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub out: usize,
    pub causal: bool,
    pub window: Option<usize>,
    pub filled: Option<usize>,
    /// The tokens are a forest that forks about once in so many.
    pub tree: Option<u64>,
    pub lengths: bool,
    /// The axes of the scores along which a mask, or a bias, varies.
    pub mask: Option<[bool; 4]>,
    pub bias: Option<[bool; 4]>,
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub sinks: bool,
    pub dropout: f64,
}

pub const PLAIN: Case = Case {
    dtype: DType::F32,
    batch: 2,
    key_heads: 2,
    group: 1,
    queries: 37,
    keys: 75,
    width: 16,
    out: 16,
    causal: false,
    window: None,
    filled: None,
    tree: None,
    lengths: false,
    mask: None,
    bias: None,
    scale: None,
    softcap: None,
    sinks: false,
    dropout: 0.0,
};

/// Four axes of numbers. An axis of size 1 broadcasts.
#[derive(Clone)]
pub struct Grid {
    pub shape: [usize; 4],
    pub values: Vec<f64>,
}

impl Grid {
    /// From -1 to 1, and exact in f16.
    fn noise(shape: [usize; 4], seed: u64) -> Self {
        let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
        let states = std::iter::successors(Some(seed), step).skip(2).take(shape.iter().product());
        Self { shape, values: states.map(|state| (state >> 55) as f64 / 256.0 - 1.0).collect() }
    }

    fn zeros(shape: [usize; 4]) -> Self {
        Self { shape, values: vec![0.0; shape.iter().product()] }
    }

    fn place(&self, at: [usize; 4]) -> usize {
        self.shape.iter().zip(at).fold(0, |place, (size, index)| place * size + index % size)
    }

    fn get(&self, at: [usize; 4]) -> f64 {
        self.values[self.place(at)]
    }

    fn row(&self, [batch, head, row]: [usize; 3]) -> &[f64] {
        &self.values[self.place([batch, head, row, 0])..][..self.shape[3]]
    }

    pub fn row_mut(&mut self, [batch, head, row]: [usize; 3]) -> &mut [f64] {
        let start = self.place([batch, head, row, 0]);
        &mut self.values[start..][..self.shape[3]]
    }

    fn add(&mut self, at: [usize; 3], factor: f64, row: &[f64]) {
        self.row_mut(at).iter_mut().zip(row).for_each(|(sum, x)| *sum += factor * x);
    }

    pub fn tensor(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        let values = self.values.iter().copied();
        match dtype {
            DType::F16 => Tensor::from_slice(&values.map(f16::from_f64).collect::<Vec<_>>(), self.shape, device),
            DType::Bool => Tensor::from_slice(&values.map(shows).collect::<Vec<_>>(), self.shape, device),
            _ => Tensor::from_slice(&values.map(|x| x as f32).collect::<Vec<_>>(), self.shape, device),
        }
    }
}

fn shows(mask: f64) -> bool {
    mask > -0.4
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[derive(Clone)]
pub struct Data {
    pub case: Case,
    pub queries: Grid,
    pub keys: Grid,
    pub values: Grid,
    pub dy: Grid,
    pub mask: Option<Grid>,
    pub bias: Option<Grid>,
    sinks: Option<Grid>,
    depths: Option<Vec<usize>>,
}

impl Case {
    fn scores(&self) -> [usize; 4] {
        [self.batch, self.key_heads * self.group, self.queries, self.keys]
    }

    fn length(&self, batch: usize) -> usize {
        if self.lengths { self.keys * (2 - batch % 3) / 3 } else { self.keys }
    }

    pub fn data(self) -> Data {
        let [batch, heads, queries, keys] = self.scores();
        let per_score = |varies: [bool; 4], seed| {
            Grid::noise(std::array::from_fn(|axis| if varies[axis] { self.scores()[axis] } else { 1 }), seed)
        };
        let mut bias = self.bias.map(|varies| per_score(varies, 6));
        for x in bias.iter_mut().flat_map(|bias| &mut bias.values) {
            *x = if *x < -0.8 { f64::NEG_INFINITY } else { *x * 4.0 };
        }
        Data {
            case: self,
            queries: Grid::noise([batch, heads, queries, self.width], 1),
            keys: Grid::noise([batch, self.key_heads, keys, self.width], 2),
            values: Grid::noise([batch, self.key_heads, keys, self.out], 3),
            dy: Grid::noise([batch, heads, queries, self.out], 4),
            mask: self.mask.map(|varies| per_score(varies, 5)),
            bias,
            sinks: self.sinks.then(|| Grid::noise([1, heads, 1, 1], 8)),
            depths: self.tree.map(|rarity| self.depths(rarity)),
        }
    }

    fn depths(&self, rarity: u64) -> Vec<usize> {
        let draws = Grid::noise([1, 1, self.keys, 2], rarity).values;
        let mut depths = vec![0];
        for draw in draws.chunks(2).skip(1) {
            let deeper = depths[depths.len() - 1] + 1;
            let forks = (draw[0] + 1.0) * (rarity as f64) < 2.0;
            depths.push(if forks { (draw[1].max(0.0) * deeper as f64) as usize } else { deeper });
        }
        depths
    }

    /// What dropout multiplies each weight by, as the CPU shows it when every key has a column to itself.
    fn gains(&self) -> Result<Grid> {
        if self.dropout == 0.0 {
            return Ok(Grid { shape: [1; 4], values: vec![1.0] });
        }
        let [batch, heads, queries, keys] = self.scores();
        let cpu = Device::cpu();
        let asking = Tensor::zeros([batch, heads, queries, 1], &cpu)?;
        let held = Tensor::zeros([keys, 1], &cpu)?;
        cpu.set_seed(SEED);
        let weights =
            asking.attention(&held, &Tensor::eye(keys, &cpu)?, AttentionOptions::new().dropout(self.dropout))?;
        let gain = |weight: f32| if weight > 0.0 { 1.0 / (1.0 - self.dropout) } else { 0.0 };
        Ok(Grid { shape: self.scores(), values: weights.to_vec::<f32>()?.into_iter().map(gain).collect() })
    }
}

impl Data {
    pub fn sees(&self, at @ [batch, _, query, key]: [usize; 4]) -> bool {
        let case = self.case;
        let filled = case.filled.unwrap_or(case.keys);
        let behind = match &self.depths {
            // A token's ancestors are those before it that are shallower than all between.
            Some(depths) => (key <= query && depths[key + 1..=query].iter().all(|&depth| depth > depths[key]))
                .then(|| depths[query] - depths[key]),
            None => (query + filled).checked_sub(case.queries + key),
        };
        let in_window = behind.is_some_and(|behind| behind < case.window.unwrap_or(usize::MAX));
        key < filled.min(case.length(batch))
            && (in_window || !(case.causal || case.window.is_some() || case.tree.is_some()))
            && self.mask.as_ref().is_none_or(|mask| shows(mask.get(at)))
            && self.bias.as_ref().is_none_or(|bias| bias.get(at) != f64::NEG_INFINITY)
    }

    /// The batch, head and place of each query.
    pub fn rows(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [batch, heads, queries, _] = self.case.scores();
        (0..batch * heads * queries).map(move |row| [row / queries / heads, row / queries % heads, row % queries])
    }

    /// The result, and the gradients of the queries, keys, values, bias and sinks.
    pub fn expected(&self) -> Result<Vec<Grid>> {
        let Self { case, queries, keys, values, dy, bias, .. } = self;
        let scale = case.scale.unwrap_or((case.width as f64).sqrt().recip());
        let gains = case.gains()?;
        let [mut y, mut dq, mut dk, mut dv] = [dy, queries, keys, values].map(|like| Grid::zeros(like.shape));
        let mut dbias = bias.as_ref().map(|like| Grid::zeros(like.shape));
        let mut dsinks = self.sinks.as_ref().map(|like| Grid::zeros(like.shape));
        for row @ [batch, head, query] in self.rows() {
            let at = |key| [batch, head, query, key];
            let held = |key| [batch, head / case.group, key];
            let added = |key| bias.as_ref().map_or(0.0, |bias| bias.get(at(key)));
            let plain = |key| scale * dot(queries.row(row), keys.row(held(key)));
            let score =
                |key| (key, case.softcap.map_or(plain(key), |cap| cap * (plain(key) / cap).tanh()) + added(key));
            let sink = self.sinks.as_ref().map_or(f64::NEG_INFINITY, |sinks| sinks.get(at(0)));
            let scores: Vec<_> = (0..case.keys).filter(|&key| self.sees(at(key))).map(score).collect();
            let top = scores.iter().map(|&(_, score)| score).fold(sink.max(f64::MIN), f64::max);
            let total = scores.iter().map(|(_, score)| (score - top).exp()).sum::<f64>() + (sink - top).exp();
            let weights = || scores.iter().map(|&(key, score)| (key, (score - top).exp() / total, gains.get(at(key))));
            for (key, weight, gain) in weights() {
                y.add(row, weight * gain, values.row(held(key)));
                dv.add(held(key), weight * gain, dy.row(row));
            }
            let mean = dot(dy.row(row), y.row(row));
            if let Some(dsinks) = &mut dsinks {
                dsinks.values[head] -= (sink - top).exp() / total * mean;
            }
            for (key, weight, gain) in weights() {
                let slope = weight * (gain * dot(dy.row(row), values.row(held(key))) - mean);
                let scale = scale * case.softcap.map_or(1.0, |cap| 1.0 - (plain(key) / cap).tanh().powi(2));
                dq.add(row, slope * scale, keys.row(held(key)));
                dk.add(held(key), slope * scale, queries.row(row));
                if let Some(dbias) = &mut dbias {
                    let place = dbias.place(at(key));
                    dbias.values[place] += slope;
                }
            }
        }
        Ok([y, dq, dk, dv].into_iter().chain(dbias).chain(dsinks).collect())
    }

    pub fn options(&self, device: &Device) -> Result<AttentionOptions> {
        let case = self.case;
        let mut options = AttentionOptions::new().causal(case.causal).dropout(case.dropout);
        options = case.window.into_iter().fold(options, AttentionOptions::window);
        options = case.filled.into_iter().fold(options, AttentionOptions::filled);
        options = case.scale.into_iter().fold(options, AttentionOptions::scale);
        options = case.softcap.into_iter().fold(options, AttentionOptions::softcap);
        if let Some(depths) = &self.depths {
            options = options.tree(&TokenTree::new(depths, device)?);
        }
        if case.lengths {
            let lengths: Vec<usize> = (0..case.batch).map(|batch| case.length(batch)).collect();
            options = options.key_lengths(&Tensor::new(lengths, device)?);
        }
        if let Some(mask) = &self.mask {
            options = options.visible(&mask.tensor(DType::Bool, device)?);
        }
        Ok(options)
    }

    /// As [`expected`](Self::expected), or without `gradients` the result alone.
    pub fn run(&self, device: &Device, gradients: bool) -> Result<Vec<Tensor>> {
        let upload = |grid: &Grid| grid.tensor(self.case.dtype, device);
        let grids = [&self.queries, &self.keys, &self.values].into_iter().chain(&self.bias).chain(&self.sinks);
        let track = |x: Tensor| if gradients { x.with_grad() } else { Ok(x) };
        let inputs = grids.map(|grid| track(upload(grid)?)).collect::<Result<Vec<_>>>()?;
        let mut options = self.bias.iter().fold(self.options(device)?, |options, _| options.bias(&inputs[3]));
        if self.sinks.is_some() {
            options = options.sinks(&inputs[inputs.len() - 1].flatten(0)?);
        }
        device.set_seed(SEED);
        let mut results = vec![inputs[0].attention(&inputs[1], &inputs[2], options)?];
        if gradients {
            results.extend(no_grad(|| results[0].vjp(&upload(&self.dy)?, &inputs.iter().collect::<Vec<_>>()))?);
        }
        eval(&results)?;
        Ok(results)
    }

    /// Compares with f64. What is not finite there must not be here, though it may spread within its row.
    pub fn check(&self, device: &Device, gradients: bool) -> Result<()> {
        let tolerance = if self.case.dtype == DType::F16 { 4e-3 } else { 2e-5 };
        let names = ["result", "dq", "dk", "dv", "dbias", "dsinks"];
        for ((got, want), name) in self.run(device, gradients)?.iter().zip(self.expected()?).zip(names) {
            assert_eq!((got.shape(), got.dtype()), (&want.shape[..], self.case.dtype), "{name} of {:?}", self.case);
            let largest = want.values.iter().filter(|x| x.is_finite()).fold(0.1, |largest, x| x.abs().max(largest));
            let got = got.to_vec::<f32>()?;
            for (row, (got, want)) in got.chunks(want.shape[3]).zip(want.values.chunks(want.shape[3])).enumerate() {
                let spoilt = want.iter().any(|x| !x.is_finite());
                let agrees = |(&got, &want): (&f32, &f64)| match got.is_finite() {
                    true => (f64::from(got) - want).abs() <= tolerance * largest,
                    false => spoilt,
                };
                let agree = got.iter().zip(want).all(agrees);
                assert!(agree, "row {row} of {name} on {device} is\n{got:?}, not\n{want:?}, for {:?}", self.case);
            }
        }
        Ok(())
    }
}

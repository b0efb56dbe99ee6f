//! What each op of a case is in the public API.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tilegrad::{AttentionOptions, ConvOptions, CrossEntropyOptions, KeepDims, PoolOptions, Tensor};

use super::{Number, Stop, Type};

#[derive(Deserialize)]
pub(super) struct Step {
    op: String,
    #[serde(rename = "in")]
    pub inputs: Vec<String>,
    pub out: Vec<String>,
    #[serde(flatten)]
    attributes: Map<String, Value>,
}

impl Step {
    pub fn run(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>, Stop> {
        let result = match (self.op.as_str(), inputs) {
            ("grad", [y, dy, by @ ..]) => return Ok(y.vjp(dy, by)?),
            ("topk", [x]) => return Ok(<[Tensor; 2]>::from(x.topk(-1, self.get("k")?)?).into()),
            ("concat", _) => Tensor::concat(inputs, self.get("axis")?)?,
            ("stack", _) => Tensor::stack(inputs, self.get("axis")?)?,
            ("einsum", _) => Tensor::einsum(&self.get::<String>("equation")?, inputs)?,
            ("where", [condition, yes, no]) => condition.where_cond(*yes, *no)?,
            ("index_add", [x, indices, values]) => x.index_add(self.get("axis")?, indices, values)?,
            ("layer_norm", [x, weight, bias]) => x.layer_norm(weight, bias, self.get("eps")?)?,
            ("attention", [queries, keys, values]) => {
                queries.attention(keys, values, AttentionOptions::new().causal(self.get("causal")?))?
            }
            (_, [x]) if self.attributes.contains_key("keep_dims") => self.reduction(x)?,
            (_, [x]) => self.unary(x)?,
            (_, [a, b]) => self.binary(a, b)?,
            _ => return Err(self.unknown()),
        };
        Ok(vec![result])
    }

    fn unary(&self, x: &Tensor) -> Result<Tensor, Stop> {
        Ok(match self.op.as_str() {
            "abs" => x.abs(),
            "ceil" => x.ceil(),
            "cos" => x.cos(),
            "detach" => Ok(x.detach()),
            "elu" => x.elu(),
            "erf" => x.erf(),
            "exp" => x.exp(),
            "expm1" => x.expm1(),
            "floor" => x.floor(),
            "gelu" => x.gelu(),
            "gelu_tanh" => x.gelu_tanh(),
            "is_finite" => x.is_finite(),
            "is_inf" => x.is_inf(),
            "is_nan" => x.is_nan(),
            "log" => x.log(),
            "log1p" => x.log1p(),
            "log_sigmoid" => x.log_sigmoid(),
            "logical_not" => x.logical_not(),
            "neg" => x.neg(),
            "reciprocal" => x.reciprocal(),
            "relu" => x.relu(),
            "round" => x.round(),
            "rsqrt" => x.rsqrt(),
            "sigmoid" => x.sigmoid(),
            "sign" => x.sign(),
            "silu" => x.silu(),
            "sin" => x.sin(),
            "softplus" => x.softplus(),
            "sqrt" => x.sqrt(),
            "square" => x.square(),
            "tanh" => x.tanh(),
            "leaky_relu" => x.leaky_relu(self.get("alpha")?),
            "clip" => x.clamp(self.get::<f64>("min")?, self.get::<f64>("max")?)?.cast(x.dtype()),
            "cast" => x.cast(self.get::<Type>("dtype")?.into()),
            "argmax" => x.argmax(self.get::<isize>("axis")?),
            "argmin" => x.argmin(self.get::<isize>("axis")?),
            "cumsum" => x.cumsum(self.get("axis")?),
            "softmax" => x.softmax(self.get("axis")?),
            "log_softmax" => x.log_softmax(self.get("axis")?),
            "reshape" => x.reshape(self.get::<Vec<isize>>("shape")?),
            "permute" => x.permute(self.get::<Vec<isize>>("axes")?),
            "broadcast_to" => x.broadcast_to(self.get::<Vec<usize>>("shape")?),
            "unsqueeze" => x.unsqueeze(self.get("axis")?),
            "squeeze" => x.squeeze(self.get::<Vec<isize>>("axes")?),
            "slice" => (0..)
                .zip(self.get::<Vec<(isize, isize, usize)>>("ranges")?)
                .try_fold(x.clone(), |x, (axis, (start, stop, step))| x.slice_step(axis, start..stop, step)),
            "flip" => x.flip(self.get::<Vec<isize>>("axes")?),
            "tile" => x.tile(self.get::<Vec<usize>>("reps")?),
            "pad" => x.pad(&self.get::<Vec<_>>("pads")?, self.get::<Number>("value")?.0),
            "tril" => x.tril(self.get("diagonal")?),
            "triu" => x.triu(self.get("diagonal")?),
            "one_hot" => x.one_hot(self.get("depth")?),
            "max_pool2d" => x.max_pool2d(self.pool_options()?),
            "avg_pool2d" => x.avg_pool2d(self.pool_options()?),
            _ => return Err(self.unknown()),
        }?)
    }

    fn binary(&self, a: &Tensor, b: &Tensor) -> Result<Tensor, Stop> {
        let flag = |name| self.get::<Option<bool>>(name).map(Option::unwrap_or_default);
        Ok(match self.op.as_str() {
            "add" => a.add(b),
            "sub" => a.sub(b),
            "mul" => a.mul(b),
            "div" => a.div(b),
            "floor_div" => a.floor_div(b),
            "mod" => a.remainder(b),
            "pow" => a.pow(b),
            "maximum" => a.maximum(b),
            "minimum" => a.minimum(b),
            "eq" => a.eq(b),
            "ne" => a.ne(b),
            "lt" => a.lt(b),
            "le" => a.le(b),
            "gt" => a.gt(b),
            "ge" => a.ge(b),
            "logical_and" => a.logical_and(b),
            "logical_or" => a.logical_or(b),
            "logical_xor" => a.logical_xor(b),
            "matmul" => a.matmul_transposed(b, flag("transpose_a")?, flag("transpose_b")?),
            "dot" => a.dot(b),
            "outer" => a.outer(b),
            "take" => a.take(self.get("axis")?, b),
            "take_along_axis" => a.take_along_axis(self.get("axis")?, b),
            "conv2d" => a.conv2d(b, self.conv_options()?),
            "cross_entropy" => match self.get("ignore_index")? {
                Some(ignored) => a.cross_entropy_with(b, CrossEntropyOptions::new().ignore(ignored)),
                None => a.cross_entropy(b),
            },
            _ => return Err(self.unknown()),
        }?)
    }

    fn reduction(&self, x: &Tensor) -> Result<Tensor, Stop> {
        let axes = self.get::<Option<Vec<isize>>>("axes")?;
        macro_rules! over_axes {
            ($method:ident $(, $extra:expr)?) => {
                match (axes, self.get::<bool>("keep_dims")?) {
                    (Some(axes), false) => x.$method(axes $(, $extra)?),
                    (Some(axes), true) => x.$method(KeepDims(axes) $(, $extra)?),
                    (None, false) => x.$method(.. $(, $extra)?),
                    (None, true) => x.$method(KeepDims(..) $(, $extra)?),
                }
            };
        }
        Ok(match self.op.as_str() {
            "sum" => over_axes!(sum),
            "prod" => over_axes!(prod),
            "mean" => over_axes!(mean),
            "var" => over_axes!(var, self.get("correction")?),
            "logsumexp" => over_axes!(logsumexp),
            "max" => over_axes!(max),
            "min" => over_axes!(min),
            "amax" => over_axes!(amax),
            "amin" => over_axes!(amin),
            "all" => over_axes!(all),
            "any" => over_axes!(any),
            _ => return Err(self.unknown()),
        }?)
    }

    fn conv_options(&self) -> Result<ConvOptions, Stop> {
        let options = ConvOptions::new().stride(self.pair("stride")?).dilation(self.pair("dilation")?);
        Ok(options.uneven_padding(self.get("padding")?).groups(self.get("groups")?))
    }

    fn pool_options(&self) -> Result<PoolOptions, Stop> {
        Ok(PoolOptions::new(self.pair("size")?).stride(self.pair("stride")?).padding(self.pair("padding")?))
    }

    fn pair(&self, name: &str) -> Result<[usize; 2], Stop> {
        self.get(name)
    }

    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T, Stop> {
        T::deserialize(self.attributes.get(name).unwrap_or(&Value::Null))
            .map_err(|error| Stop::Malformed(format!("attribute {name} of {}: {error}", self.op)))
    }

    fn unknown(&self) -> Stop {
        Stop::Malformed(format!("the runner knows no op {} of {} inputs", self.op, self.inputs.len()))
    }
}

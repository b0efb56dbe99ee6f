//! What cannot change when a run is resumed.

/// Something about a run that cannot change when it is resumed, as a message would put it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fact {
    pub(super) name: String,
    pub(super) value: String,
}

impl Fact {
    /// The fact that `name` is `value`.
    pub fn new(name: impl ToString, value: impl ToString) -> Self {
        Self { name: name.to_string(), value: value.to_string() }
    }
}

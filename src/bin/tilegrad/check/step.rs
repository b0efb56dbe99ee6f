use super::probes::Family;

pub const FAMILIES: &[Family] = &[];

//! The families of encoder that are built in. Each has a typed config, an [`EncoderFamily`] and an entry in
//! [`FAMILIES`]. A family reads only its own keys, so those of other families are ignored, as in `transformers`.

mod bert;
mod common;
mod dinov2;
mod distilbert;
mod roberta;
mod vit;

use super::descriptor::EncoderFamily;

pub const FAMILIES: &[EncoderFamily] =
    &[bert::FAMILY, distilbert::FAMILY, roberta::FAMILY, roberta::XLM, vit::FAMILY, dinov2::FAMILY];

pub fn find(model_type: &str) -> Option<&'static EncoderFamily> {
    FAMILIES.iter().find(|family| family.model_type == model_type)
}

#[cfg(test)]
mod tests {
    use super::FAMILIES;
    use crate::io::Config;
    use crate::models::unsupported_model;

    #[test]
    fn the_list_of_supported_models_has_every_family() {
        let message = unsupported_model(&Config::default(), "a model").to_string();
        let words = Vec::from_iter(message.split([' ', ',', ';']));
        for family in FAMILIES {
            assert!(words.contains(&family.model_type), "{} is not in: {message}", family.model_type);
        }
    }
}

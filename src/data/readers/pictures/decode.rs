//! From an image file to a network's input.

use std::io::Cursor;
use std::path::Path;

use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use super::{Augmentation, ImageSummary, PicturePreparation};
use crate::data::examples::check_room;
use crate::io::Parsed;
use crate::models::Interpolation;
use crate::{Error, Result};

const MAX_PIXELS: u64 = 1 << 28;
/// An image with a greater aspect ratio would be too large if it were resized before it is cropped.
const MAX_ASPECT_RATIO: u32 = 16;
/// A random crop takes at least this share of the shorter side.
const MIN_CROP_SHARE: f64 = 0.85;

/// Checks that an image file is complete. An image of up to `decode_limit` pixels is decoded too.
pub fn check(path: &Path, decode_limit: u64) -> Result<ImageSummary> {
    with_file(path, |bytes| {
        let decoder = open(bytes)?;
        let (width, height) = decoder.dimensions();
        if u64::from(width) * u64::from(height) <= decode_limit {
            decode_upright(decoder)?;
        }
        let mut checksum = flate2::Crc::new();
        checksum.update(bytes);
        Ok(ImageSummary { shorter_side: width.min(height) as usize, checksum: checksum.sum() })
    })
}

/// Fills `planes`, red then green then blue, from the image's centre crop, or from the crop that `augmentation` picks.
pub fn prepare(
    path: &Path,
    preparation: &PicturePreparation,
    augmentation: Option<Augmentation>,
    planes: &mut [f32],
) -> Result<()> {
    let image = with_file(path, |bytes| decode_upright(open(bytes)?))?;
    let aspect_ratio = image.width().max(image.height()) / image.width().min(image.height());
    let is_a_strip = aspect_ratio > MAX_ASPECT_RATIO;
    let pixels = match augmentation {
        None if preparation.scales_whole && (preparation.squeezes || !is_a_strip) => {
            scaled_then_cropped(image, preparation)
        }
        _ => cropped_then_scaled(image, preparation, augmentation),
    };
    let pixels = pixels.into_rgb8().into_raw();
    for (channel, plane) in planes.chunks_mut(preparation.size * preparation.size).enumerate() {
        let mean = preparation.mean[channel] as f32;
        let std = preparation.std[channel] as f32;
        for (value, pixel) in plane.iter_mut().zip(pixels.as_chunks::<3>().0) {
            *value = (f32::from(pixel[channel]) / 255.0 - mean) / std;
        }
    }
    Ok(())
}

fn scaled_then_cropped(image: DynamicImage, preparation: &PicturePreparation) -> DynamicImage {
    let size = preparation.size as u32;
    let scaled = (f64::from(size) / preparation.crop) as u64;
    let shorter = image.width().min(image.height());
    let resized =
        |side: u32| if preparation.squeezes { scaled } else { scaled * u64::from(side) / u64::from(shorter) } as u32;
    let width = resized(image.width());
    let height = resized(image.height());
    // Pillow resizes horizontally and then vertically, and rounds each time. The `image` crate is only fast vertically,
    // hence the rotation.
    let to_height =
        |image: DynamicImage, height| image.resize_exact(image.width(), height, filter(preparation.interpolation));
    let at_width = to_height(on_white(image).rotate90(), width).rotate270();
    let whole = to_height(at_width, height);
    whole.crop_imm((width - size) / 2, (height - size) / 2, size, size)
}

fn cropped_then_scaled(
    image: DynamicImage,
    preparation: &PicturePreparation,
    augmentation: Option<Augmentation>,
) -> DynamicImage {
    const CENTRE: Augmentation = Augmentation { size: 1.0, left: 0.5, top: 0.5, flip: 0.0 };
    let Augmentation { left, top, flip, .. } = augmentation.unwrap_or(CENTRE);
    let share = augmentation.map_or(1.0, |random| MIN_CROP_SHARE + (1.0 - MIN_CROP_SHARE) * random.size);
    let width = image.width();
    let height = image.height();
    let size = preparation.size as u32;
    let crop_side = |side: u32| {
        let available = if preparation.squeezes { side } else { width.min(height) };
        ((f64::from(available) * share).round() as u32).max(1)
    };
    let crop_width = crop_side(width);
    let crop_height = crop_side(height);
    let offset = |length: u32, side: u32, draw: f64| (f64::from(length - side + 1) * draw) as u32;
    let mut square =
        image.crop_imm(offset(width, crop_width, left), offset(height, crop_height, top), crop_width, crop_height);
    drop(image);
    square = on_white(square);
    // The centre crop is taken after resizing, as timm takes it: a small image's own pixels are too coarse.
    let scaled = if augmentation.is_some() { size } else { (f64::from(size) / preparation.crop) as u32 };
    let margin = (f64::from(scaled - size) / 2.0).round_ties_even() as u32;
    // Averaging blocks is far quicker than a wide filter, and as good for the first part of the way.
    if crop_width.min(crop_height) > 4 * scaled && preparation.interpolation != Interpolation::Nearest {
        square = square.thumbnail_exact(2 * scaled, 2 * scaled);
    }
    let resized = square.resize_exact(scaled, scaled, filter(preparation.interpolation));
    let square = resized.crop_imm(margin, margin, size, size);
    if flip < 0.5 || !preparation.mirror { square } else { square.fliph() }
}

fn filter(interpolation: Interpolation) -> FilterType {
    match interpolation {
        Interpolation::Nearest => FilterType::Nearest,
        Interpolation::Bilinear => FilterType::Triangle,
        Interpolation::Bicubic => FilterType::CatmullRom,
        Interpolation::Lanczos => FilterType::Lanczos3,
    }
}

fn with_file<R>(path: &Path, read: impl FnOnce(&[u8]) -> Parsed<R>) -> Result<R> {
    read(&crate::io::file::read(path)?).map_err(|cause| Error::file(path, cause))
}

/// The format is detected from the contents, since images from the web are often misnamed.
fn open(bytes: &[u8]) -> Parsed<impl ImageDecoder> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(|error| error.to_string())?;
    let whole = match reader.format() {
        Some(ImageFormat::Jpeg) => jpeg_ends(bytes),
        Some(ImageFormat::Png) => bytes.windows(4).rev().any(|name| name == b"IEND"),
        Some(ImageFormat::WebP) => {
            u32::from_le_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]) as usize <= bytes.len() - 8
        }
        _ => {
            let start = bytes[..bytes.len().min(12)].escape_ascii();
            return Err(format!("not a JPEG, PNG or WebP picture: it starts with \"{start}\""));
        }
    };
    if !whole {
        return Err("the image is cut short".into());
    }
    let decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    let fits = (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height)));
    if fits { Ok(decoder) } else { Err(format!("{width}×{height} is not between 1 and {MAX_PIXELS} pixels")) }
}

/// Whether a JPEG's scan has an end. The decoder would make up the rest of one that has none.
fn jpeg_ends(bytes: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    const END: [u8; 2] = [0xff, 0xd9];
    let mut rest = &bytes[2..];
    // The segments before the scan are stepped over, since a thumbnail in one has its own end.
    loop {
        rest = match *rest {
            [0xff, SCAN, ..] => return rest.windows(2).rev().any(|marker| marker == END),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}

/// Decodes an image and applies its EXIF orientation.
fn decode_upright(mut decoder: impl ImageDecoder) -> Parsed<DynamicImage> {
    // The image, and one rotated or cropped copy.
    check_room(2 * decoder.total_bytes()).map_err(|error| error.to_string())?;
    let orientation = decoder.orientation().map_err(damaged)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    Ok(image)
}

fn damaged(error: image::ImageError) -> String {
    format!("the image is damaged, or of a kind that is not supported: {}", error.to_string().trim())
}

/// Composites onto white, as a viewer does. A transparent pixel often has the colour of the drawing itself.
fn on_white(image: DynamicImage) -> DynamicImage {
    if !image.color().has_alpha() {
        return image;
    }
    let mut pixels = image.into_rgba8();
    for [colours @ .., alpha] in pixels.as_chunks_mut::<4>().0 {
        for colour in colours {
            *colour = 255 - (u16::from(255 - *colour) * u16::from(*alpha) / 255) as u8;
        }
        *alpha = 255;
    }
    pixels.into()
}

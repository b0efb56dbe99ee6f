//! From a picture's file to a network's input.

use std::io::Cursor;
use std::path::Path;

use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use super::PicturePreparation;
use crate::data::examples::check_room;
use crate::io::Parsed;
use crate::models::Interpolation;
use crate::{Error, Result};

const MAX_PIXELS: u64 = 1 << 28;
/// A picture whose sides are in a greater ratio would be too large once scaled whole.
const LONGEST_SHAPE: u32 = 16;
/// A random crop takes at least this share of the shorter side.
const LEAST_CROP: f64 = 0.85;

/// A picture's shorter side and its file's checksum, if it seems whole. One of up to `most_pixels` is decoded too.
pub fn check(path: &Path, most_pixels: u64) -> Result<(usize, u32)> {
    with_file(path, |bytes| {
        let decoder = open(bytes)?;
        let (width, height) = decoder.dimensions();
        if u64::from(width) * u64::from(height) <= most_pixels {
            upright(decoder)?;
        }
        let mut checksum = flate2::Crc::new();
        checksum.update(bytes);
        Ok((width.min(height) as usize, checksum.sum()))
    })
}

/// Fills `planes`, red then green then blue, from a square of the picture: the central one, or that which `draws` choose.
pub fn prepare(path: &Path, recipe: &PicturePreparation, draws: Option<[f64; 4]>, planes: &mut [f32]) -> Result<()> {
    let picture = with_file(path, |bytes| upright(open(bytes)?))?;
    let is_a_strip = picture.width().max(picture.height()) / picture.width().min(picture.height()) > LONGEST_SHAPE;
    let pixels = match draws {
        None if recipe.scales_whole && (recipe.squeezes || !is_a_strip) => scaled_then_cropped(picture, recipe),
        _ => cropped_then_scaled(picture, recipe, draws),
    };
    let pixels = pixels.into_rgb8().into_raw();
    for (channel, plane) in planes.chunks_mut(recipe.size * recipe.size).enumerate() {
        let mean = recipe.mean[channel] as f32;
        let std = recipe.std[channel] as f32;
        for (value, pixel) in plane.iter_mut().zip(pixels.as_chunks::<3>().0) {
            *value = (f32::from(pixel[channel]) / 255.0 - mean) / std;
        }
    }
    Ok(())
}

fn scaled_then_cropped(picture: DynamicImage, recipe: &PicturePreparation) -> DynamicImage {
    let size = recipe.size as u32;
    let sides = [picture.width(), picture.height()];
    let scaled = (f64::from(size) / recipe.crop) as u64;
    let shorter = sides[0].min(sides[1]);
    let [width, height] =
        sides.map(|side| if recipe.squeezes { scaled } else { scaled * u64::from(side) / u64::from(shorter) } as u32);
    // Pillow scales across and then down, and rounds each time. `image` is quick at scaling down alone, hence the turn.
    let to_height =
        |picture: DynamicImage, height| picture.resize_exact(picture.width(), height, filter(recipe.interpolation));
    let whole = to_height(to_height(on_white(picture).rotate90(), width).rotate270(), height);
    whole.crop_imm((width - size) / 2, (height - size) / 2, size, size)
}

fn cropped_then_scaled(picture: DynamicImage, recipe: &PicturePreparation, draws: Option<[f64; 4]>) -> DynamicImage {
    let [share, across, down, flip] = match draws {
        Some([share, across, down, flip]) => [LEAST_CROP + (1.0 - LEAST_CROP) * share, across, down, flip],
        None => [1.0, 0.5, 0.5, 0.0],
    };
    let width = picture.width();
    let height = picture.height();
    let size = recipe.size as u32;
    let shared = |length: u32| ((f64::from(length) * share).round() as u32).max(1);
    let sides = (if recipe.squeezes { [width, height] } else { [width.min(height); 2] }).map(shared);
    let offset = |length: u32, side: u32, draw: f64| (f64::from(length - side + 1) * draw) as u32;
    let mut square =
        picture.crop_imm(offset(width, sides[0], across), offset(height, sides[1], down), sides[0], sides[1]);
    drop(picture);
    square = on_white(square);
    // The central crop is taken after scaling, as timm takes it: a small picture's own pixels are too coarse.
    let scaled = if draws.is_some() { size } else { (f64::from(size) / recipe.crop) as u32 };
    let margin = (f64::from(scaled - size) / 2.0).round_ties_even() as u32;
    // Averaging blocks is far quicker than a wide filter, and as good for the first part of the way.
    if sides[0].min(sides[1]) > 4 * scaled && recipe.interpolation != Interpolation::Nearest {
        square = square.thumbnail_exact(2 * scaled, 2 * scaled);
    }
    let square = square.resize_exact(scaled, scaled, filter(recipe.interpolation)).crop_imm(margin, margin, size, size);
    if flip < 0.5 || !recipe.mirror { square } else { square.fliph() }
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

/// The format is told by the contents, since pictures from the web are often misnamed.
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
        return Err("the picture is cut short".into());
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

fn upright(mut decoder: impl ImageDecoder) -> Parsed<DynamicImage> {
    // The picture, and one turned or cropped copy.
    check_room(2 * decoder.total_bytes()).map_err(|error| error.to_string())?;
    let orientation = decoder.orientation().map_err(damaged)?;
    let mut picture = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    picture.apply_orientation(orientation);
    Ok(picture)
}

fn damaged(error: image::ImageError) -> String {
    format!("the picture is damaged, or of a kind that is not supported: {}", error.to_string().trim())
}

/// As a viewer shows it. What lies under a transparent pixel is often the colour of the drawing itself.
fn on_white(picture: DynamicImage) -> DynamicImage {
    if !picture.color().has_alpha() {
        return picture;
    }
    let mut pixels = picture.into_rgba8();
    for [colours @ .., alpha] in pixels.as_chunks_mut::<4>().0 {
        for colour in colours {
            *colour = 255 - (u16::from(255 - *colour) * u16::from(*alpha) / 255) as u8;
        }
        *alpha = 255;
    }
    pixels.into()
}

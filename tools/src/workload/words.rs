//! The vocabulary of generated text: words so common that each is one token in most tokenizers.

use std::sync::LazyLock;

const WORDS: &str = "\
    the of and to in is that for it as was with be by on not he this are or his from at which \
    but have an had they you were one all we can her has been if more when will who so no out \
    up said what its about into than them only other new some time these two may then do first \
    any my now such like our over man me even most made after also did many must back years \
    where much your way well down each just those how too state good very make world still own \
    see men work long get here both life being under never day same know while last might us \
    great old year off come since go came right used take three few house use place home small \
    found part high every does left number war away water fact less put think hand far took \
    head yet set told end why eyes find going look asked later point next city give group \
    young days let room side given order face case need best felt along thing light least big \
    mind done open kind help turn door sense seen god area name free want top human law act \
    past gave white today week car word field lot hard five sure four real above half money \
    body air held keep feel love true full show means local seem book cost clear land road \
    black short class play tell wife age voice girl able town boy line job red";

pub fn word(id: u8) -> &'static str {
    static BY_ID: LazyLock<Vec<&str>> = LazyLock::new(|| WORDS.split(' ').collect());
    BY_ID[usize::from(id)]
}

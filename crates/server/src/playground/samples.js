// The files that the page starts with.

export const SAMPLES = {
  "shapes.py": `from dataclasses import dataclass
from math import pi


@dataclass
class Rectangle:
    width: float
    height: float

    def perimeter(self) -> float:
        return 2 * (self.width + self.height)


@dataclass
class Circle:
    radius: float

    def perimeter(self) -> fl`,
  "cart.js": `const cart = [
  { name: "tea", price: 4.5, quantity: 2 },
  { name: "mug", price: 12, quantity: 1 },
];

// The cost of all items in the cart.
function total(items) {
  `,
  "words.rs": `use std::collections::HashMap;

/// Counts how often each word occurs in the text.
fn count_words(text: &str) -> HashMap<&str, usize> {
    `,
};

// The number formats of PTX. `decode` reads the low bits of a word, and `encode` rounds to even.

inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }

struct F16 {
  static constexpr int BITS = 16;
  static float decode(uint32_t bits) {
    const uint32_t sign = (bits & 0x8000) << 16, size = (bits & 0x7FFF) << 13;
    return size >= 0x7C00 << 13 ? as_float(sign | size | 0x7F800000) : as_float(sign | size) * 0x1p112f;
  }
  static uint32_t encode(float value) {
    const uint32_t sign = as_bits(value) >> 16 & 0x8000, size = as_bits(value) & 0x7FFFFFFF;
    if (value != value) return 0x7FFF;
    if (as_float(size) >= 65520) return sign | 0x7C00;
    if (as_float(size) < 0x1p-14f) return sign | uint32_t(__builtin_rintf(as_float(size) * 0x1p24f));
    return sign | (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  }
};

struct BF16 {
  static constexpr int BITS = 16;
  static float decode(uint32_t bits) { return as_float(bits << 16); }
  static uint32_t encode(float value) {
    return value != value ? 0x7FFF : (as_bits(value) + 0x7FFF + (as_bits(value) >> 16 & 1)) >> 16;
  }
};

struct TF32 {
  static constexpr int BITS = 32;
  static float decode(uint32_t bits) { return as_float(bits & 0xFFFFE000); }
};

struct U8 {
  static constexpr int BITS = 8;
  static int decode(uint32_t bits) { return uint8_t(bits); }
  static uint32_t encode(int value) { return value < 0 ? 0 : value > 255 ? 255 : value; }
};

struct S8 {
  static constexpr int BITS = 8;
  static int decode(uint32_t bits) { return int8_t(bits); }
};

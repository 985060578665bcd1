package kernels

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/moeckpt/moeckpt/tensor"
)

// An MXFP4 group is 32 values in 16 bytes under one scale.
const groupValues, groupBytes = 32, 16

var e2m1Magnitudes = [8]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6}

// mxfp4Values holds the BF16 value of each code under each scale. All finite ones are exact.
var mxfp4Values = func() (values [256][16]uint16) {
	for scale := range values {
		for code, magnitude := range e2m1Magnitudes {
			h := toBF16(magnitude * fromE8M0(uint8(scale)))
			values[scale][code], values[scale][code+8] = h, h|0x8000
		}
	}
	return values
}()

// DecodeMXFP4 writes the values of MXFP4 rows to dst, which has shape [rows, 32n].
//
// codes is U8 [rows, 16n]: two E2M1 numbers a byte, low nibble first. scales is U8 [rows, n]: each
// multiplies 32 values by 2^(scale-127). Overflow, and the scale 255, which means NaN, are errors.
func DecodeMXFP4(dst, codes, scales tensor.Block) error {
	to, dstErr := decodedMatrix(dst)
	from, codesErr := matrixOf("MXFP4 codes", codes, tensor.U8)
	by, scalesErr := matrixOf("MXFP4 scales", scales, tensor.U8)
	if err := cmp.Or(dstErr, codesErr, scalesErr); err != nil {
		return err
	}
	if from.rows != to.rows || by.rows != to.rows || to.cols != by.cols*groupValues || from.cols != by.cols*groupBytes {
		return fmt.Errorf("MXFP4 values %s, codes %s and scales %s: want [rows 32n], [rows 16n] and [rows n]",
			list(dst.Shape), list(codes.Shape), list(scales.Shape))
	}
	if to.rows == 0 || to.cols == 0 {
		return nil
	}
	if to.dtype == tensor.BF16 && to.dense() && from.dense() {
		return expandMXFP4(to, from, by)
	}
	return expandMXFP4Staged(to, from, by)
}

// expandMXFP4Staged serves other dtypes and strides through scratch tiles.
func expandMXFP4Staged(dst, codes, scales matrix) error {
	var gathered [decodeRows * decodeCols / 2]byte
	var decoded [decodeRows * decodeCols * 2]byte
	for t := range dst.tiles(decodeRows, decodeCols) {
		to := packed(decoded[:], tensor.BF16, t.rows, t.cols)
		from := codes.part(tile{t.row, t.col / 2, t.rows, t.cols / 2})
		if strided := from; !strided.dense() {
			from = packed(gathered[:], codes.dtype, strided.rows, strided.cols)
			move(from, strided)
		}
		if err := expandMXFP4(to, from, scales.part(tile{t.row, t.col / groupValues, t.rows, t.cols / groupValues})); err != nil {
			return err
		}
		if err := copyMatrix(dst.part(t), to); err != nil {
			return err
		}
	}
	return nil
}

// expandMXFP4 fills dense BF16 from dense codes.
func expandMXFP4(dst, codes, scales matrix) error {
	if expandMXFP4Vector(dst, codes, scales) {
		return nil
	}
	for r := range dst.rows {
		halves, pairs := as[[groupValues]uint16](dst.row(r)), as[[groupBytes]byte](codes.row(r))
		for g := range halves {
			scale := scales.data[r*scales.pitch+g*scales.step]
			values, group := &mxfp4Values[scale], &halves[g]
			for i, pair := range &pairs[g] {
				group[2*i], group[2*i+1] = values[pair&15], values[pair>>4]
			}
			if scale > maxSafeScale {
				if err := checkGroup(&pairs[g], scale); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// maxSafeScale is the largest scale under which every code is finite.
const maxSafeScale = 252

func checkGroup(pairs *[groupBytes]byte, scale uint8) error {
	if scale == 0xff {
		return errors.New("MXFP4 scale 255 means NaN; want 0 to 254")
	}
	for _, pair := range pairs {
		if magnitude := e2m1Magnitudes[max(pair&7, pair>>4&7)]; !finite(magnitude * fromE8M0(scale)) {
			return overflow(float64(magnitude)*float64(fromE8M0(scale)), tensor.BF16)
		}
	}
	return nil
}

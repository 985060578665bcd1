// Package noise makes random tensors that are computed as they are read, so that they take no memory.
package noise

import (
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"math"
	"math/bits"
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// noise is a tensor in which each 8 bytes are a hash of their position. Masking the hash to the
// sign, the mantissa and two exponent bits makes floats of it with no arithmetic.
type noise struct {
	dtype           tensor.DType
	shape           tensor.Shape
	key, mask, base uint64
}

// noiseRMS is the root mean square of numbers spread evenly over each of the four octaves above 1.
const noiseRMS = 7

const each16, each32 = 0x0001_0001_0001_0001, 0x0000_0001_0000_0001

// Signed returns a BF16 or F32 tensor whose root mean square is about size. The same name gives the same values.
func Signed(name string, dtype tensor.DType, shape tensor.Shape, size float64) shard.Value {
	exponent := uint64(127 + math.Round(math.Log2(size/noiseRMS)))
	if dtype == tensor.F32 {
		return &noise{dtype, shape, keyOf(name), 0x81FF_FFFF * each32, exponent << 23 * each32}
	}
	return &noise{dtype, shape, keyOf(name), 0x81FF * each16, exponent << 7 * each16}
}

// NearOne returns a BF16 tensor of values from 0.875 to 1.25.
func NearOne(name string, shape tensor.Shape) shard.Value {
	return &noise{tensor.BF16, shape, keyOf(name), 0x003F * each16, 0x3F60 * each16}
}

func keyOf(name string) uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	return mix(hash.Sum64())
}

func mix(x uint64) uint64 {
	high, low := bits.Mul64(x, x^0xE703_7ED1_A0B4_28DB)
	return high ^ low
}

func (n *noise) DType() tensor.DType { return n.dtype }
func (n *noise) Shape() tensor.Shape { return n.shape }

const noiseBand = 256 << 10

var noiseBuffers = sync.Pool{New: func() any { return new([]byte) }}

func (n *noise) Read(box tensor.Box, dst tensor.Block) error {
	if !box.Inside(n.shape) {
		return fmt.Errorf("box %v lies outside shape %v", box, n.shape)
	}
	if box.Size.Elements() == 0 {
		return nil
	}
	if dst.DType == n.dtype && dst.Contiguous() {
		n.fill(box, dst.Bytes())
		return nil
	}
	buffer := noiseBuffers.Get().(*[]byte)
	defer noiseBuffers.Put(buffer)
	rowBytes := box.Size[1:].Elements() * n.dtype.Size()
	for row, step := 0, max(noiseBand/rowBytes, 16); row < box.Size[0]; row += step {
		band := box.With(0, box.Start[0]+row, min(step, box.Size[0]-row))
		*buffer = slices.Grow((*buffer)[:0], band.Size[0]*rowBytes)[:band.Size[0]*rowBytes]
		n.fill(band, *buffer)
		if err := kernels.Copy(dst.Slice(band.Within(box)), tensor.BlockOf(*buffer, n.dtype, band.Size)); err != nil {
			return err
		}
	}
	return nil
}

// fill writes a box, row-major.
func (n *noise) fill(box tensor.Box, out []byte) {
	size, last := n.dtype.Size(), len(n.shape)-1
	rowBytes := box.Size[last] * size
	for row := range box.Size[:last].Elements() {
		at, stride, rest := box.Start[last], n.shape[last], row
		for axis := last - 1; axis >= 0; axis-- {
			at += (box.Start[axis] + rest%box.Size[axis]) * stride
			stride, rest = stride*n.shape[axis], rest/box.Size[axis]
		}
		n.run(at*size, out[row*rowBytes:][:rowBytes])
	}
}

// run writes the tensor's bytes from an offset on.
func (n *noise) run(offset int, out []byte) {
	const step = 0xA076_1D64_78BD_642F
	state, mask, base := n.key+uint64(offset/8)*step, n.mask, n.base
	for skip := offset % 8; len(out) > 0; skip = 0 {
		for ; skip == 0 && len(out) >= 8; out = out[8:] {
			binary.LittleEndian.PutUint64(out, mix(state)&mask+base)
			state += step
		}
		var word [8]byte
		binary.LittleEndian.PutUint64(word[:], mix(state)&mask+base)
		out, state = out[copy(out, word[skip:]):], state+step
	}
}

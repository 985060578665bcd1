package model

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

// Random returns a BF16 model of the config's architecture whose values are computed as they are
// read, from the seed alone. A depth other than 0 replaces the number of layers, and then leaves
// out multi-token prediction.
func Random(config *Config, depth int, seed uint64) (*Model, error) {
	spec, err := config.Spec()
	if err != nil {
		return nil, err
	}
	if depth != 0 && depth != len(spec.Layers) {
		if config, err = withDepth(config, spec, depth); err != nil {
			return nil, err
		}
		if spec, err = config.Spec(); err != nil {
			return nil, err
		}
	}
	m := &Model{Spec: spec, Config: config.Unquantised().WithDType(tensor.BF16), Values: shard.Values{}}
	for p := range spec.Params() {
		m.Values[p.String()] = newNoise(spec, p, seed)
	}
	return m, nil
}

// withDepth cuts the layers short, or lengthens them: by starting over, or else with copies of the last.
func withDepth(config *Config, spec *Spec, depth int) (resized *Config, err error) {
	if err := inRange("the number of layers", depth, 1, MaxLayers); err != nil {
		return nil, err
	}
	for _, period := range []int{len(spec.Layers), 1} {
		wanted := spec.Clone()
		for len(wanted.Layers) < depth {
			wanted.Layers = append(wanted.Layers, wanted.Layers[len(wanted.Layers)-period])
		}
		wanted.Layers, wanted.MTP = wanted.Layers[:depth], nil
		if resized, err = ConfigFor(wanted, config); err == nil {
			break
		}
	}
	return resized, err
}

// noise is a tensor in which each 8 bytes are a hash of their position. Masking the hash to the
// sign, the mantissa and two exponent bits makes floats of it with no arithmetic.
type noise struct {
	dtype           tensor.DType
	shape           tensor.Shape
	key, mask, base uint64
}

// noiseRMS is the root mean square of numbers spread evenly over each of the four octaves above 1.
const noiseRMS = 7

func newNoise(spec *Spec, p Param, seed uint64) *noise {
	hash := fnv.New64a()
	fmt.Fprint(hash, seed, " ", p)
	n := &noise{dtype: tensor.BF16, shape: spec.Shape(p), key: mix(hash.Sum64())}
	size := 0.1 // of biases and sinks
	switch {
	case p.Role == Embedding && !spec.Tied:
		size = 1
	case len(n.shape) == 2: // keeps the size of its input
		size = 1 / math.Sqrt(float64(n.shape[1]))
	case p.Role.Class() == ClassSelection: // small beside the scores, or it would decide alone
		size = 0.1 / float64(n.shape[0])
	}
	exponent := uint64(127 + math.Round(math.Log2(size/noiseRMS)))
	const each16, each32 = 0x0001_0001_0001_0001, 0x0000_0001_0000_0001
	switch p.Role.Class() {
	case ClassSelection:
		n.dtype, n.mask, n.base = tensor.F32, 0x81FF_FFFF*each32, exponent<<23*each32
	case ClassNorm:
		n.mask, n.base = 0x003F*each16, 0x3F60*each16 // 0.875 to 1.25
	default:
		n.mask, n.base = 0x81FF*each16, exponent<<7*each16
	}
	return n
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

// fill writes a box of a vector or a matrix, row-major.
func (n *noise) fill(box tensor.Box, out []byte) {
	size := n.dtype.Size()
	if len(n.shape) == 1 {
		n.run(box.Start[0]*size, out)
		return
	}
	rowBytes := box.Size[1] * size
	for row := range box.Size[0] {
		n.run(((box.Start[0]+row)*n.shape[1]+box.Start[1])*size, out[row*rowBytes:][:rowBytes])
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

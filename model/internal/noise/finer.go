package noise

import (
	"crypto/subtle"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Positive returns an F32 tensor like Signed's, without the signs.
func Positive(name string, shape tensor.Shape, size float64) shard.Value {
	n := Signed(name, tensor.F32, shape, size).(*noise)
	n.mask &= 0x7FFF_FFFF * each32
	return n
}

// Finer returns an F32 tensor that rounds to a BF16 one, and has random bits below it. A wider tensor
// has no room for them, and is returned as it is.
func Finer(name string, coarse shard.Value) shard.Value {
	if coarse.DType() != tensor.BF16 {
		return coarse
	}
	return finer{&noise{tensor.F32, coarse.Shape(), keyOf(name), 0x7FFF * each32, 0}, coarse}
}

type finer struct {
	*noise
	coarse shard.Value
}

func (f finer) Read(box tensor.Box, dst tensor.Block) error {
	high, low := tensor.NewBlock(tensor.F32, box.Size), tensor.NewBlock(tensor.F32, box.Size)
	if err := f.coarse.Read(box, high); err != nil {
		return err
	}
	if err := f.noise.Read(box, low); err != nil {
		return err
	}
	subtle.XORBytes(high.Data, high.Data, low.Data)
	return kernels.Copy(dst, high)
}

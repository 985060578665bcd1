package cuda

import (
	"cmp"
	"fmt"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// NewWeights implements kernels.Device.
func (d *Device) NewWeights(dtype tensor.DType, count, out, in int) kernels.Weights {
	if dtype != tensor.BF16 && dtype != tensor.F16 && dtype != tensor.F32 && dtype != tensor.U8 {
		_ = d.fail(fmt.Errorf("weights of type %s; want BF16, F16, F32 or U8", dtype))
	}
	return kernels.Weights{Memory: d.newBlock(count * out * in * dtype.Size()), DType: dtype, Count: count, Out: out, In: in}
}

// Fill implements kernels.Device. A band that fits half a stage is still going up when Fill returns.
func (d *Device) Fill(w kernels.Weights, first, rows int, read func(dst []byte) error) error {
	d.staging.turns <- struct{}{}
	defer func() { <-d.staging.turns }()
	var st *stage
	if err := d.do(func() (err error) { st, err = d.staging.get(); return err }); err != nil {
		return err
	}
	defer d.staging.put(st)

	rowBytes := w.In * w.DType.Size()
	var band []byte
	var half *stageHalf
	if err := d.do(func() (err error) { band, half, err = st.take(d.driver, rows*rowBytes); return err }); err != nil {
		return err
	}
	if err := read(band); err != nil || len(band) == 0 {
		return err
	}
	b := w.Memory.(*block)
	return d.do(func() error {
		if err := d.driver.waitFor(b.released); err != nil {
			return err
		}
		half.target.Store(b)
		defer b.filling.Store(true)
		err := d.driver.upload(b.address+address(first*rowBytes), band, half.stream)
		if len(band) > halfBytes {
			return cmp.Or(err, d.driver.wait(half.stream))
		}
		return err
	})
}

// filled returns the memory of some weights, once the bands that were handed to Fill have arrived.
func (d *Device) filled(w kernels.Weights) *block {
	b := w.Memory.(*block)
	if b.filling.Swap(false) {
		d.try(func() error { return d.staging.finish(b) })
	}
	return b
}

// FreeWeights implements kernels.Device.
func (d *Device) FreeWeights(w kernels.Weights) {
	if w.Memory != nil {
		d.freeBlock(d.filled(w))
	}
}

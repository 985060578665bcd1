package cuda

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/moeckpt/moeckpt/kernels"
)

const floatBytes = 4

// addressOf returns where m starts, or 0 if it is absent.
func addressOf(m kernels.Matrix) address {
	if m.Absent() {
		return 0
	}
	return m.Memory.(*block).address + address(m.Offset*floatBytes)
}

func bytesOf(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*floatBytes)
}

func contiguous(m kernels.Matrix) bool { return m.Rows == 1 || m.Stride == m.Cols }

func (d *Device) undefinedMatrix(rows, cols int) kernels.Matrix {
	return kernels.Matrix{Memory: d.newBlock(rows * cols * floatBytes), Rows: rows, Cols: cols, Stride: cols}
}

// assign copies x to dst, or zeros if x is absent.
func (d *Device) assign(dst, x kernels.Matrix) {
	d.launch(kernel{"rows", "assign"}, perRow(dst), dst, x, dst.Cols)
}

// NewMatrix implements kernels.Device.
func (d *Device) NewMatrix(rows, cols int) kernels.Matrix {
	m := d.undefinedMatrix(rows, cols)
	d.assign(m, kernels.Matrix{})
	return m
}

// Free implements kernels.Device.
func (d *Device) Free(matrices ...kernels.Matrix) {
	for _, m := range matrices {
		if !m.Absent() {
			d.freeBlock(m.Memory.(*block))
		}
	}
}

// Upload implements kernels.Device.
func (d *Device) Upload(dst kernels.Matrix, values []float32) {
	values = values[:dst.Rows*dst.Cols]
	if len(values) == 0 {
		return
	}
	if !contiguous(dst) {
		packed := d.undefinedMatrix(dst.Rows, dst.Cols)
		defer d.Free(packed)
		d.Upload(packed, values)
		d.assign(dst, packed)
		return
	}
	d.send(addressOf(dst), bytesOf(values))
}

// inlineBytes is the most that the driver sends among a stream's commands, and so not behind the uploads of weights.
const inlineBytes = 60 << 10

// send queues a copy of data, which may be reused at once. Small ones are not waited for, so that the host keeps ahead.
func (d *Device) send(dst address, data []byte) {
	const mostUnsent = 64
	d.try(func() error {
		if len(data) > inlineBytes || len(d.unsent) == mostUnsent {
			return cmp.Or(d.driver.upload(dst, data, d.compute), d.waitForCompute())
		}
		d.unsent = append(d.unsent, slices.Clone(data))
		return d.driver.upload(dst, d.unsent[len(d.unsent)-1], d.compute)
	})
}

func (d *Device) waitForCompute() error {
	err := d.driver.wait(d.compute)
	d.unsent = nil
	return err
}

// Download implements kernels.Device.
func (d *Device) Download(src kernels.Matrix) ([]float32, error) {
	values := make([]float32, src.Rows*src.Cols)
	if len(values) == 0 {
		return values, d.Sync()
	}
	if !contiguous(src) {
		packed := d.undefinedMatrix(src.Rows, src.Cols)
		defer d.Free(packed)
		d.assign(packed, src)
		src = packed
	}
	return values, d.do(func() error {
		return cmp.Or(d.driver.download(bytesOf(values), addressOf(src), d.compute), d.waitForCompute())
	})
}

package cuda

import (
	"math/bits"
	"slices"
	"unsafe"

	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/internal/vector"
	"github.com/moeckpt/moeckpt/kernels"
)

var _ region.Device = (*Device)(nil)

// FreeMemory implements region.Device.
func (d *Device) FreeMemory() (bytes int64) {
	d.try(func() (err error) { bytes, err = d.driver.freeMemory(); return err })
	return bytes
}

// Unpack implements region.Device.
func (d *Device) Unpack(w kernels.Weights, parts []region.Placed) {
	tasks := make([]task, len(parts))
	for i, p := range parts {
		target := d.filled(w).address + address((p.Row*w.In+p.Col)*w.DType.Size())
		tasks[i] = task{want: d.operandOf(p.Operand), target: target, rows: int32(p.Rows), cols: int32(p.Cols)}
	}
	d.launchTasks("unpack", tasks, int(w.DType), w.In)
}

// Match implements region.Device.
func (d *Device) Match(results kernels.Matrix, pairs []region.Pair) {
	var exact, rounded []task
	for _, p := range pairs {
		t := task{d.operandOf(p.Want), d.operandOf(p.Got), addressOf(results.RowRange(p.Result, 1)), int32(p.Want.Rows), int32(p.Want.Cols)}
		if p.Rounded {
			rounded = append(rounded, t)
		} else {
			exact = append(exact, t)
		}
	}
	d.launchTasks("equal", exact)
	d.launchTasks("roundsTo", rounded)
}

// launchTasks runs a kernel of src/regions.cu on a list of tasks.
func (d *Device) launchTasks(name string, tasks []task, args ...any) {
	const mostTasks = inlineBytes / int(unsafe.Sizeof(task{}))
	const tileElements, mostBlocks = 64 * 64, 2048
	for tasks := range slices.Chunk(tasks, mostTasks) {
		largest := 0
		for _, t := range tasks {
			largest = max(largest, int(t.rows)*int(t.cols))
		}
		list := d.newBlock(len(vector.As[byte](tasks)))
		d.send(list.address, vector.As[byte](tasks))
		blocks := min(largest/(4*tileElements)+1, mostBlocks)
		d.launch(kernel{"regions", name}, grid{x: blocks, y: len(tasks), threads: 256}, append([]any{list.address}, args...)...)
		d.freeBlock(list)
	}
}

// These are laid out as their namesakes in src/regions.cu.
type (
	part struct {
		data             address
		rowStep, colStep int64
		dtype, sizeLog   int32
	}
	operand struct {
		first, scales, global, zeros, sizes           part
		codes, cast, roundedScale, divide, transposed int32
		at, tile, skipped                             [2]int32
		grid                                          [5]float32
		nibbles                                       vector.Nibbles
	}
	task struct {
		want, got  operand
		target     address
		rows, cols int32
	}
)

func (d *Device) partOf(p region.Part) part {
	size := p.DType.Size()
	return part{
		data:    d.filled(*p.Bytes).address + address(p.Offset),
		rowStep: int64(p.Strides[0] * size), colStep: int64(p.Strides[1] * size),
		dtype: int32(p.DType), sizeLog: int32(bits.TrailingZeros(uint(size))),
	}
}

func (d *Device) operandOf(from region.Operand) operand {
	const byteCodes, nibbleCodes = 1, 2
	o := operand{first: d.partOf(from.Parts[0]), cast: int32(from.Cast), transposed: flag(from.Transposed())}
	if from.Scheme == nil {
		return o
	}
	f := from.Scheme.Formula()
	optional := func(i int) part {
		if i == 0 {
			return part{}
		}
		return d.partOf(from.Parts[i])
	}
	pair := func(p [2]int) [2]int32 { return [2]int32{int32(p[0]), int32(p[1])} }
	tile, skipped := from.ScaleTile()
	o.scales, o.global, o.zeros, o.sizes = d.partOf(from.Parts[1]), optional(f.Global), optional(f.Zeros), optional(f.Sizes)
	o.roundedScale, o.divide = flag(f.RoundedScale), flag(f.Divide)
	o.at, o.tile, o.skipped = pair(from.At), pair(tile), pair(skipped)
	o.grid = [5]float32{f.Grid.Least, 1 / float32(int(1)<<f.Grid.FractionBits), f.Grid.Top, f.Grid.Reach, f.Grid.Floor}
	if o.codes = byteCodes; f.Nibbles != nil {
		o.codes, o.nibbles = nibbleCodes, *f.Nibbles
	}
	return o
}

func flag(set bool) int32 {
	if set {
		return 1
	}
	return 0
}

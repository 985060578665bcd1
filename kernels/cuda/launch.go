package cuda

import (
	"embed"
	"fmt"
	"math"
	"sync"
	"unsafe"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/kernels"
)

//go:generate sh generate.sh

//go:embed ptx/*.ptx
var ptx embed.FS

// kernel names a function of src/<module>.cu.
type kernel struct{ module, name string }

const warp = 32

// perRow gives each row of m a block.
func perRow(m kernels.Matrix) grid {
	return grid{x: m.Rows, y: min(m.Cols, 1), threads: 256}
}

// perHead gives each head of each row a warp.
func perHead(h kernels.Heads) grid {
	return grid{x: h.Rows, y: h.Count, threads: warp}
}

// launch queues k, unless the grid is empty.
func (d *Device) launch(k kernel, g grid, args ...any) {
	if g.x == 0 || g.y == 0 {
		return
	}
	d.try(func() error {
		f, err := d.function(k)
		if err == nil {
			err = d.driver.launch(f, g, d.compute, parameters(args))
		}
		if err != nil {
			return fmt.Errorf("kernel %s: %w", k.name, err)
		}
		return nil
	})
}

func (d *Device) function(k kernel) (function, error) {
	if f, ok := d.functions[k]; ok {
		return f, nil
	}
	m, err := d.module(k.module)()
	if err != nil {
		return nil, err
	}
	f, err := d.driver.function(m, k.name, maxSharedBytes(k))
	d.functions[k] = f
	return f, err
}

// module returns a function that has the driver compile the named PTX, the first time it is called.
func (d *Device) module(name string) func() (module, error) {
	if d.modules[name] == nil {
		d.modules[name] = sync.OnceValues(func() (module, error) {
			text, err := ptx.ReadFile("ptx/" + name + ".ptx")
			if err != nil {
				return nil, err
			}
			m, err := d.driver.load(string(text))
			if err != nil {
				return nil, fmt.Errorf("compiling PTX, which takes a driver for CUDA 12.0 or later: %w", err)
			}
			return m, nil
		})
	}
	return d.modules[name]
}

// compileAhead starts on the modules that most runs need, while the caller reads its first weights.
func (d *Device) compileAhead() {
	for _, name := range []string{gemmHiLo.module, "routing", "attention", "regions"} {
		compile := d.module(name)
		d.compiling.Go(func() {
			defer crash.Catch()
			d.try(func() error { _, err := compile(); return err })
		})
	}
}

// parameters lays arguments out as src/common.cuh describes, each in 8 bytes.
func parameters(args []any) []unsafe.Pointer {
	words := make([]uint64, 0, 3*len(args))
	for _, arg := range args {
		switch a := arg.(type) {
		case kernels.Matrix:
			words = append(words, uint64(addressOf(a)), uint64(a.Stride))
		case kernels.Heads:
			words = append(words, uint64(addressOf(a.Matrix)), uint64(a.Stride), uint64(a.Step))
		case address:
			words = append(words, uint64(a))
		case float32:
			words = append(words, uint64(math.Float32bits(a)))
		case bool:
			words = append(words, uint64(flag(a)))
		default:
			words = append(words, uint64(a.(int)))
		}
	}
	params := make([]unsafe.Pointer, len(words))
	for i := range words {
		params[i] = unsafe.Pointer(&words[i])
	}
	return params
}

package cuda

// These tests need no GPU.

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unsafe"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

func TestPTXIsCurrent(t *testing.T) {
	headers, _ := filepath.Glob("src/*.cuh")
	sources, _ := filepath.Glob("src/*.cu")
	if compiled, _ := ptx.ReadDir("ptx"); len(compiled) != len(sources) {
		t.Errorf("%d files of PTX for %d sources", len(compiled), len(sources))
	}
	for _, source := range sources {
		hash := sha256.New()
		for _, name := range append(headers, source) {
			text, err := os.ReadFile(name)
			must.OK(t, err)
			hash.Write(text)
		}
		compiled, err := ptx.ReadFile("ptx/" + strings.TrimSuffix(filepath.Base(source), ".cu") + ".ptx")
		if err != nil || !strings.Contains(string(compiled), fmt.Sprintf("// Sources: %x\n", hash.Sum(nil))) {
			t.Errorf("the PTX of %s is stale: run go generate ./kernels/cuda", source)
		}
	}
}

// fakeDriver keeps account of memory and checks launches against the PTX. It computes nothing.
type fakeDriver struct {
	driver
	capacity, held, allocations int
	sizes                       map[address]int
	launched                    map[string]bool
	closed                      bool
}

var (
	errFull = errors.New("out of memory")
	entry   = regexp.MustCompile(`\.entry (\w+)\(([^)]*)\)`)
)

func fakeDevice(t *testing.T, capacity int) (*Device, *fakeDriver) {
	f := &fakeDriver{capacity: capacity, sizes: map[address]int{}, launched: map[string]bool{}}
	d, err := newDevice(f, hardware{"fake", 8, 0})
	must.OK(t, err)
	return d, f
}

func (f *fakeDriver) alloc(bytes int) (address, error) {
	if f.held+bytes > f.capacity {
		return 0, errFull
	}
	f.held += bytes
	f.allocations++
	f.sizes[address(f.allocations)] = bytes
	return address(f.allocations), nil
}

func (f *fakeDriver) free(a address) error               { f.held -= f.sizes[a]; return nil }
func (f *fakeDriver) close() error                       { f.closed = true; return nil }
func (*fakeDriver) enter() error                         { return nil }
func (*fakeDriver) newStream() (stream, error)           { return 0, nil }
func (*fakeDriver) upload(address, []byte, stream) error { return nil }
func (*fakeDriver) wait(stream) error                    { return nil }
func (*fakeDriver) newEvent() (event, error)             { return 0, nil }
func (*fakeDriver) freeEvent(event) error                { return nil }
func (*fakeDriver) record(event, stream) error           { return nil }
func (*fakeDriver) waitFor(event) error                  { return nil }
func (*fakeDriver) load(text string) (module, error)     { return text, nil }

func (*fakeDriver) function(m module, name string, _ int) (function, error) {
	for _, match := range entry.FindAllStringSubmatch(m.(string), -1) {
		if match[1] == name {
			return match, nil
		}
	}
	return nil, errors.New("not in its module")
}

func (f *fakeDriver) launch(fn function, _ grid, _ stream, params []unsafe.Pointer) error {
	match := fn.([]string)
	f.launched[match[1]] = true
	if want := strings.Count(match[2], ".param"); len(params) != want {
		return fmt.Errorf("%d parameters, want %d", len(params), want)
	}
	return nil
}

func TestEveryKernelIsLaunchedWithItsParameters(t *testing.T) {
	d, f := fakeDevice(t, 1<<30)
	m := d.NewMatrix(256, 256)
	h := m.Heads(2, 128)
	for _, d.plainBF16 = range []bool{false, true} {
		d.Linear(m, m, d.NewWeights(tensor.F16, 1, 256, 256), kernels.LinearOptions{})
		d.Linear(m, m, d.NewWeights(tensor.BF16, 1, 256, 256), kernels.LinearOptions{})
		d.GroupedLinear(m, m, d.NewWeights(tensor.BF16, 8, 256, 256), m, kernels.LinearOptions{})
	}
	d.Route(kernels.Routing{}, m, kernels.Router{})
	d.Sort(kernels.Dispatch{Offsets: m}, m)
	d.BestKeys(m, m, 1, 1)
	d.Gather(m, m, m, m)
	d.Scatter(m, m, m, m)
	d.Activate(m, m, m, kernels.Activation{})
	d.Add(m, m, 1)
	d.ScaleRows(m, m)
	d.Clamp(m, 1)
	d.Compare(m, m, m)
	d.RMSNorm(h, h, m, 0)
	d.Rotate(h, m, m, false)
	d.Attend(h, kernels.Attention{})
	w := d.NewWeights(tensor.BF16, 1, 1, 1)
	stored := region.Operand{Parts: []region.Part{{Bytes: &w, DType: tensor.BF16}}}
	d.Unpack(w, []region.Placed{{Operand: stored}})
	d.Match(m, []region.Pair{{Want: stored, Got: stored}, {Want: stored, Got: stored, Rounded: true}})
	must.OK(t, d.Sync())
	for _, compile := range d.modules {
		text, err := compile()
		must.OK(t, err)
		for _, match := range entry.FindAllStringSubmatch(text.(string), -1) {
			if !f.launched[match[1]] {
				t.Errorf("kernel %s was never launched", match[1])
			}
		}
	}
}

func TestTasksHaveTheSizeThatTheKernelsAssume(t *testing.T) {
	if want := fmt.Sprint("sizeof(Task) == ", unsafe.Sizeof(task{}), ","); !strings.Contains(string(must.Get(os.ReadFile("src/regions.cu"))), want) {
		t.Errorf("src/regions.cu does not assert %q", want)
	}
}

func TestFirstFailureSticks(t *testing.T) {
	d, f := fakeDevice(t, 100)
	m := d.NewMatrix(10, 10)
	w := d.NewWeights(tensor.I8, 1, 2, 2)
	d.Linear(m, m, w, kernels.LinearOptions{})
	_, downloadErr := d.Download(m)
	for _, err := range []error{d.Sync(), downloadErr, d.Fill(w, 0, 2, nil)} {
		if !errors.Is(err, errFull) || !strings.Contains(err.Error(), "400 bytes") {
			t.Errorf("got %v, want the failed allocation of 400 bytes", err)
		}
	}
	if len(f.launched) > 0 {
		t.Errorf("launched %v after the failure", f.launched)
	}
}

func TestUseAfterCloseFails(t *testing.T) {
	d, _ := fakeDevice(t, 100)
	must.OK(t, errors.Join(d.Close(), d.Close()))
	if err := d.Sync(); !errors.Is(err, errClosed) {
		t.Errorf("got %v, want %v", err, errClosed)
	}
}

func TestUnusableGPUsAreRefused(t *testing.T) {
	f := new(fakeDriver)
	if _, err := newDevice(f, hardware{"T4", 7, 5}); err == nil || !strings.Contains(err.Error(), "7.5") || !f.closed {
		t.Errorf("an old GPU gave error %v, closed %v", err, f.closed)
	}
	for _, index := range []int{-1, 1 << 20} {
		if _, err := Open(index); err == nil {
			t.Errorf("Open(%d) succeeded", index)
		}
	}
}

func TestPoolReusesMemoryAndStaysBounded(t *testing.T) {
	const largest, live = 1 << 20, 4
	for _, capacity := range []int{1 << 40, live * largest * 3 / 2} {
		d, f := fakeDevice(t, capacity)
		random := rand.New(rand.NewPCG(3, 4))
		var held [live]kernels.Weights
		for i := range 2000 {
			d.FreeWeights(held[i%live])
			held[i%live] = d.NewWeights(tensor.BF16, 1, 1, random.IntN(largest/2))
			if f.held > 2*d.pool.peakBytes {
				t.Fatalf("holds %d bytes, for a peak of %d in use", f.held, d.pool.peakBytes)
			}
		}
		must.OK(t, d.Sync())
		if f.allocations > 1000 {
			t.Errorf("%d of 2000 requests reached the driver", f.allocations)
		}
	}
}

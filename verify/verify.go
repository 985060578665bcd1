// Package verify compares checkpoints, and reports where they differ.
//
// A round trip proves little: an import and an export that are wrong in the same way cancel. So
// besides comparing the logical tensors, Run computes with each checkpoint as its own framework
// would, from the tensors that each rank stores. The package is handed readers, and knows no layout.
//
// This package has the options, the types that layouts fill in, and the report. The work is done in internal/.
package verify

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/compare"
	"github.com/moeckpt/moeckpt/verify/internal/forward"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

// Subject is a checkpoint under test.
type Subject struct {
	// Name is what the report calls it, such as its path.
	Name  string
	Model *model.Model
	// Ranks is needed for the forward checks of a Model that has a Spec, Modules for those of one
	// that has none.
	Ranks   Ranks
	Modules []Module
	// Edited, on the first subject, is Model after the edits that the second was written with.
	// The second's tensors must then equal Edited, while its forward is still held against Ranks.
	Edited *model.Model
	// StateDict is the same checkpoint before its Model was given a Spec, if it has Modules. They run too,
	// since the forward pass sees only merged weights, in which a wrong split does not show.
	StateDict *Subject
	// Training, if set, is compared too.
	Training *model.Training
}

// Options adjust Run. The zero value runs every check that the subjects allow, on the CPU.
type Options struct {
	// Checks lists the checks to run. It is an error if one that is listed cannot run.
	Checks []Check
	// Device returns the device for the forward pass, which the caller closes. It is called once the
	// tensors that the pass does not read have been compared, so a GPU can be starting meanwhile.
	Device func() (kernels.Device, error)
	// Tokens is the number of random tokens, 256 by default. Seed chooses them. More than 256 are
	// cut into sequences of equal length, and rounded up to fill the last.
	Tokens int
	Seed   uint64
	// Tolerance is the greatest relative L2 error that passes. If it is 0, a block is allowed 2e-5
	// against the other subject and 1e-4 against a recording, and the logits 2e-5 for each layer, but
	// 1e-4 at least.
	Tolerance float64
	// Cast says that the second subject was rounded to this type, and widens the default tolerance
	// to suit. Leave it unset if the cast lost nothing.
	Cast tensor.DType
	// Quantized says that the second subject is a cast or quantised copy of the first. Each weight may then
	// differ by its own rounding. If any is quantised, the forward checks measure how far the logits and
	// the routing moved, and fail only a block that is unlike the first subject's.
	Quantized bool
	// AllowRerouting says that the second subject's routers were changed on purpose. Rerouted tokens
	// are then counted, and neither they nor their effects fail.
	AllowRerouting bool
	// Expect is the path of a safetensors file of recorded inputs and outputs to hold the subjects
	// against. Dump is where to write such a file from the first subject. It replaces only an earlier
	// recording, and only if every check passes.
	Expect, Dump string
	// Part confines the run to a share of the layers. Merge joins the reports.
	Part Part
	// Jobs is the number of goroutines that read; by default, one for each core.
	Jobs int
	// MaxMemory bounds the memory of the process, in bytes. The forward pass then takes fewer tokens
	// if it must, and a bound that cannot be kept is an error.
	MaxMemory int64
	// Progress is told of the bytes that a check has gone through, from one goroutine at a time.
	// The forward checks share one pass, which goes by the name of the later and compares most tensors too.
	Progress func(check Check, done, total int64)

	// weightLimit lets tests stream tiny weights in pieces.
	weightLimit int64
	// noDrift lets tests explain the drift of shallow models.
	noDrift bool
}

// Run compares b with a. If b is nil, it checks a's replicas, that its forward pass is finite, and
// that it matches Options.Expect. A difference is no error: it is a Finding in the Report.
func Run(ctx context.Context, a, b *Subject, o Options) (*Report, error) {
	r, err := newRun(a, b, o)
	if err != nil {
		return nil, err
	}
	for _, step := range []func(context.Context) error{r.prepareForward, r.beginTensors, r.checkTraining, r.checkForward, r.finishTensors, r.checkModules} {
		if err := step(ctx); r.stopIfUndecodable(err) {
			break
		} else if err != nil {
			return nil, err
		}
	}
	r.checkSettings()
	if err := r.writeDump(); err != nil {
		return nil, err
	}
	r.conclude()
	return r.report, nil
}

// run is the state of one call of Run.
type run struct {
	Options
	// readers is Jobs, or more where they mostly wait for a server.
	readers  int
	subjects []*Subject
	models   compare.Models
	pass     forward.Options
	// dump is what the forward pass recorded, if it ran to its end.
	dump   *recording.Recording
	log    outcome.Log
	report *Report
}

func newRun(a, b *Subject, o Options) (*run, error) {
	const maxTokens = 1 << 15
	switch {
	case o.Tokens < 0 || o.Tokens > maxTokens:
		return nil, fmt.Errorf("--tokens %d; want 1 to %d", o.Tokens, maxTokens)
	case !(o.Tolerance >= 0) || math.IsInf(o.Tolerance, 0):
		return nil, fmt.Errorf("--tolerance %v; want a positive number, such as 2e-5", o.Tolerance)
	case o.Quantized && b == nil:
		return nil, errors.New("--quantized needs two checkpoints: the original, then its rounded copy")
	case o.Quantized && len(o.Checks) > 0 && !slices.Contains(o.Checks, CheckTensors):
		return nil, errors.New("--quantized judges the weights, so --checks must include tensors")
	case o.Quantized && b.Model.Quantised():
		o.Cast = tensor.F8E4M3
	case o.Quantized:
		o.Cast = cmp.Or(o.Cast, tensor.BF16)
	}
	readers := cmp.Or(max(o.Jobs, 0), cores.Count())
	if o.Jobs <= 0 && (store.IsRemote(a.Name) || b != nil && store.IsRemote(b.Name)) {
		readers = max(readers, store.InFlight)
	}
	o.Jobs = cmp.Or(max(o.Jobs, 0), cores.Count())
	if o.Device == nil {
		o.Device = func() (kernels.Device, error) { return cpu.New(o.Jobs), nil }
	}
	if o.Progress == nil {
		o.Progress = func(Check, int64, int64) {}
	}
	r := &run{Options: o, readers: readers, subjects: []*Subject{a}, report: &Report{A: a.Name, Expect: o.Expect}}
	r.models = compare.Models{Pair: rankview.Pair{A: a.view()}, Log: &r.log, Jobs: readers, Rounded: o.Quantized}
	if b != nil {
		r.subjects, r.models.B, r.report.B = append(r.subjects, b), b.view(), b.Name
	}
	if o.MaxMemory > 0 {
		r.models.Jobs = min(readers, max(1, int((o.MaxMemory-forward.ProgramBytes)/compare.PartBytes)))
	}
	return r, cmp.Or(r.chooseChecks(), r.chooseShare())
}

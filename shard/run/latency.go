package run

import (
	"slices"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// hideLatency fits the run to a slow source or a remote destination.
func (r *runner) hideLatency() {
	_, inParts := r.sink.(store.PartSink)
	if r.identity.Gathered || !inParts && !slices.ContainsFunc(r.audit.planned, func(f *store.File) bool { return store.IsSlow(f) }) {
		return
	}
	// With no parts to hold, the memory has room for more workers.
	if r.waitInParallel(); !inParts && !r.workersGiven {
		r.Workers = maxWorkers
	}
	r.identity.Gathered, r.identity.BandBytes = true, r.bandBytes()
	ranges := map[tensor.File][]store.Range{}
	for _, view := range r.plan.Sources() {
		ranges[view.File] = append(ranges[view.File], store.Range{Start: view.Offset, End: view.Offset + int64(view.Shape.Span(view.Strides)*view.DType.Size())})
	}
	for file, expected := range ranges {
		store.Expect(file, expected)
	}
}

// waitInParallel adds workers that will mostly wait, unless the user has chosen their number.
func (o *Options) waitInParallel() {
	if !o.workersGiven {
		o.Workers = max(o.Workers, store.InFlight)
	}
}

package verify

import (
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// The internal packages cannot import this one, so they have the report's types again, in package outcome.

func exportFinding(_ int, f outcome.Finding) Finding {
	return Finding{Check(f.Check), f.Layer, f.Block, f.Expert, f.Stage, f.Param, f.File, f.Tensor, f.Message, f.Cause, f.NotFinite}
}

func (f Finding) internal() outcome.Finding {
	return outcome.Finding{
		Check: string(f.Check), Layer: f.Layer, Block: f.Block, Expert: f.Expert, Stage: f.Stage,
		Param: f.Param, File: f.File, Tensor: f.Tensor, Message: f.Message, Cause: f.Cause, NotFinite: f.NotFinite,
	}
}

func exportBlock(_ int, b outcome.Block) Block {
	return Block{b.Name, Measure(b.Error), b.Tolerance, b.OK}
}

func exportPadding(_ int, p outcome.Padding) Padding {
	return Padding{p.Name, p.Rows, Measure(p.Probability), Measure(p.WithMeanRows)}
}

func exportLayer(_ int, l outcome.Layer) LayerResult {
	experts := lists.Map(l.Experts, func(_ int, m outcome.Measure) Measure { return Measure(m) })
	return LayerResult{l.Layer, lists.Map(l.Blocks, exportBlock), experts, Routing(l.Routing), (*Measure)(l.Drift)}
}

func internalLayer(_ int, l LayerResult) outcome.Layer {
	experts := lists.Map(l.Experts, func(_ int, m Measure) outcome.Measure { return outcome.Measure(m) })
	blocks := lists.Map(l.Blocks, func(_ int, b Block) outcome.Block {
		return outcome.Block{Name: b.Name, Error: outcome.Measure(b.Error), Tolerance: b.Tolerance, OK: b.OK}
	})
	return outcome.Layer{Layer: l.Layer, Blocks: blocks, Experts: experts, Routing: outcome.Routing(l.Routing), Drift: (*outcome.Measure)(l.Drift)}
}

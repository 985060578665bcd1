package forward

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// summarise counts what ran, and lists what did not.
func (p *pass) summarise() {
	for _, layer := range p.result.Layers {
		if n := p.spec().Layer(layer.Layer).MoE.Experts; n > 0 {
			p.result.MoEBlocks, p.result.Experts = p.result.MoEBlocks+1, p.result.Experts+n
		}
	}
	if !p.Logits {
		p.result.Unexercised = append(p.result.Unexercised, "everything outside the MoE blocks")
	}
	if p.broken {
		// The checks that a NaN cut short must not pass. Only in the head does it leave the MoE blocks whole.
		p.result.Stopped = slices.ContainsFunc(p.Log.Findings, func(f outcome.Finding) bool { return f.NotFinite && f.Block != outcome.Head })
		p.result.Recording = nil
		p.result.Unexercised = append(p.result.Unexercised, "everything after the first NaN or infinity")
	}
	for _, s := range p.sides {
		for i := p.depth(); i < len(s.spec.Layers)+len(s.spec.MTP); i++ {
			p.result.Unexercised = append(p.result.Unexercised, fmt.Sprintf("layer %d (multi-token prediction)", i))
		}
		p.result.Unexercised = append(p.result.Unexercised, s.Model.Carried...)
	}
	slices.Sort(p.result.Unexercised)
	p.result.Unexercised = slices.Compact(p.result.Unexercised)
}

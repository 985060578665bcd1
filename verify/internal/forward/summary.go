package forward

import (
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
)

// summarise writes the checks' summaries, and lists what did not run.
func (p *pass) summarise() {
	p.result.Summaries = map[string]string{outcome.MoE: p.moeSummary()}
	if p.Logits {
		summary := display.Count(p.Tokens, "token") + " through " + display.Count(len(p.result.Layers), "layer")
		for _, b := range p.result.Outer {
			if b.Name == outcome.Logits || b.Name == outcome.RecordedLogits || b.Name == outcome.RecordedMTPLogits {
				summary += fmt.Sprintf(", %s error %v", b.Name, b.Error)
			}
		}
		p.result.Summaries[outcome.Logits] = summary
	} else {
		p.result.Unexercised = append(p.result.Unexercised, "everything outside the MoE blocks")
	}
	if p.broken {
		p.markStopped()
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

// markStopped keeps the checks that a NaN cut short from passing. Only in the head does it leave the MoE blocks whole.
func (p *pass) markStopped() {
	at := p.Log.Findings[slices.IndexFunc(p.Log.Findings, func(f outcome.Finding) bool { return f.NotFinite })]
	if p.result.Stopped = at.Block != outcome.Head; p.result.Stopped {
		where := fmt.Sprintf("NaN or infinity in %s, at %s", p.A.Name, at.Place())
		p.result.Summaries = map[string]string{outcome.MoE: where, outcome.Logits: where}
	}
}

func (p *pass) moeSummary() string {
	blocks, experts, worst := 0, 0, outcome.Measure(0)
	for _, layer := range p.result.Layers {
		if n := p.spec().Layer(layer.Layer).MoE.Experts; n > 0 {
			blocks, experts = blocks+1, experts+n
		}
		for _, err := range layer.Experts {
			worst = max(worst, err)
		}
		for _, b := range layer.Blocks {
			if b.Name == outcome.MoE || b.Name == outcome.RecordedMoE {
				worst = max(worst, b.Error)
			}
		}
	}
	summary := display.Count(experts, "expert") + " in " + display.Count(blocks, "block")
	if p.B != nil || p.Expect != nil && len(p.Expect.MoE) > 0 {
		summary += fmt.Sprint(", worst error ", worst)
	} else {
		summary += ", checked only for NaN and infinity"
	}
	if p.result.Routing.Tokens > 0 {
		summary += "; " + p.result.Routing.String()
	}
	return summary
}

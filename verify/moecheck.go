package verify

import (
	"fmt"
	"slices"
)

// expertFindings is how many failing experts of a layer get a finding of their own.
const expertFindings = 4

// moePair is one layer's MoE block on both sides. So that the weights stream by once, all its tokens
// form one input: those forced through every expert, the recorded ones, A's stream, and B's own.
type moePair struct {
	*pass
	result *LayerResult
	place  Finding
	record moeRecord
	// forced, streamStart and shared are rows: where the forced tokens end, where A's stream starts,
	// and where the tokens that both sides take end.
	forced, streamStart, shared int
	// experts counts the router's rows that both sides have.
	experts int
	runs    []*moeRun
}

// moe prepares a layer's MoE blocks.
func (p *pass) moe(result *LayerResult, views []Layer) block {
	blocks := each(p.sides, func(i int, s *side) *moeBlock { return s.moe(s.spec.Layers[result.Layer].MoE, views[i].MoE) })
	m := &moePair{pass: p, result: result, place: Finding{Check: CheckLogits, Layer: &result.Layer, Block: blockMoE}}
	m.experts = min(blocks[0].routed(), blocks[len(blocks)-1].routed())
	if k := blocks[0].Router.TopK; p.runs(CheckMoE) {
		m.place.Check, m.forced = CheckMoE, (p.perExpert*m.experts+k-1)/k
	}
	m.record = p.recordedMoE(result.Layer)
	m.streamStart = m.forced + m.record.input.rows()
	m.shared = m.streamStart + p.tokens
	return func(dst, x matrix) {
		defer p.scope()()
		m.run(blocks, x)
		if p.loader.err() != nil {
			return
		}
		m.judge()
		m.judgeRecording()
		m.warnOfTwins()
		if p.dump != nil {
			a := m.runs[0]
			choice := table{floats(a.choice[m.streamStart*a.Router.TopK:]), a.Router.TopK}
			p.dump.moe[result.Layer] = &moeRecord{p.download(p.own(a.x)), p.download(p.own(a.output)), choice}
		}
		p.addOutputs(dst, each(m.runs, func(_ int, r *moeRun) matrix { return r.output }))
	}
}

func (m *moePair) run(blocks []*moeBlock, x matrix) {
	input := m.matrix(m.streamStart+x.Rows, x.Cols)
	m.Upload(input.RowRange(0, m.forced), m.normal(m.tokens, m.forced).values)
	m.Upload(input.RowRange(m.forced, m.record.input.rows()), m.record.input.values)
	m.Add(input.RowRange(m.streamStart, x.Rows), x, 1)

	unrouted := max(0, m.forced-routedForced)
	a := blocks[0].route(input.RowRange(0, m.shared), unrouted)
	a.force(m.forced, m.experts)
	m.followRecording(a)
	a.run()
	m.runs = []*moeRun{a}
	if len(blocks) > 1 {
		b := blocks[1].route(input, unrouted)
		b.force(m.forced, m.experts)
		m.followA(a, b)
		b.run()
		m.runs = append(m.runs, b)
	}
}

// followRecording settles near-ties as the recording did, if it says how.
func (m *moePair) followRecording(a *moeRun) {
	choice := m.record.choice
	if choice.cols != a.Router.TopK || choice.rows() != m.record.input.rows() {
		return
	}
	for t := range choice.rows() {
		recorded := integers(choice.row(t))
		a.follow(m.forced+t, recorded, m.limits.score, &m.result.Routing)
		if m.whole && len(m.expect.ids) == choice.rows() {
			// The stream has drifted from the recorded input, by as much as the logits may.
			a.follow(m.streamStart+t, recorded, max(m.limits.score, m.limits.logits), new(Routing))
		}
	}
}

// followA settles B's near-ties as A did. Where B agrees with A on A's input, its own stream takes the
// same experts too: there rounding noise would flip a close choice, and swamp the logits.
func (m *moePair) followA(a, b *moeRun) {
	for t := m.forced; t < m.shared; t++ {
		followed := b.follow(t, a.chosen(t), m.limits.score, &m.result.Routing)
		if own := t + m.tokens; followed && t >= m.streamStart && own < b.x.Rows {
			copy(b.chosen(own), a.chosen(t))
		}
	}
}

// judge goes through the stages in order, and blames the combination only if all before it agree.
func (m *moePair) judge() {
	a, b := m.runs[0], m.runs[len(m.runs)-1]
	before := len(m.report.Findings)
	m.judgeRouter(a, b)
	m.judgeExperts(a, b)
	// A framework that skips the shared experts beside zero experts is part of what AllowRerouting excuses.
	if len(b.view.Shared) > 0 || len(a.view.Shared) > 0 && !m.AllowRerouting {
		place := m.place
		place.Block = blockShared
		m.pass.judge(place, &m.result.Blocks, m.distance(a.sharedOutput, b.sharedOutput), m.suspects(sharedSuspect))
	}
	d := m.distance(a.routedRows(a.output), b.routedRows(b.output))
	ok := d.error().within(m.limits.block) || m.AllowRerouting && d.error().finite()
	if !ok && len(m.report.Findings) == before {
		place := m.place
		place.Stage = stageCombine
		m.fail(place, d, m.suspects(routerSuspect))
	}
	if m.b != nil || !ok {
		m.result.Blocks = append(m.result.Blocks, Block{blockMoE, d.error(), m.limits.block, ok})
	}
}

func (m *moePair) suspects(of func(*moeBlock) suspect) []suspect {
	return each(m.runs, func(_ int, r *moeRun) suspect { return of(r.moeBlock) })
}

func (m *moePair) judgeRouter(a, b *moeRun) {
	place := m.place
	place.Stage = stageRouter
	if d := (distance{gap: b.routerSum(m.shared), norm: a.routerSum(m.shared)}); !d.error().finite() {
		m.fail(place, d, m.suspects(routerSuspect))
		return
	}
	routing := m.result.Routing
	place.Message = routing.String()
	ok := routing.Rerouted == 0
	// With more or fewer zero experts a softmax has other terms, even if the choice is the same.
	if m.b != nil && a.routed() == b.routed() {
		gap := scoreGap(a.scores, b.scores)
		if !gap.within(m.limits.score) {
			ok, place.Message = false, fmt.Sprintf("scores differ by %v, tolerance %v; %v", gap, Measure(m.limits.score), routing)
		}
		m.result.Blocks = append(m.result.Blocks, Block{blockRouter, gap, m.limits.score, ok || m.AllowRerouting})
	}
	if !ok && !m.AllowRerouting && !m.broken {
		m.report.add(m.diagnose(place, m.suspects(routerSuspect)))
	}
}

// expertDistances compares each expert's outputs, over the tokens that both sides sent to it.
func (m *moePair) expertDistances(a, b *moeRun) []distance {
	defer m.scope()()
	k := a.Router.TopK
	sums := m.matrix(k*m.shared, 2)
	for slot := range k {
		end := m.scope()
		m.Compare(sums.RowRange(slot*m.shared, m.shared), a.slotOutput(slot, m.shared), b.slotOutput(slot, m.shared))
		end()
	}
	rows, distances := m.download(sums), make([]distance, m.experts)
	for i, e := range a.choice {
		if e == b.choice[i] {
			row := rows.row(i%k*m.shared + i/k)
			distances[e].add(distance{float64(row[0]), float64(row[1])})
		}
	}
	return distances
}

func (m *moePair) judgeExperts(a, b *moeRun) {
	distances := m.expertDistances(a, b)
	var failed []int
	for e, d := range distances {
		if !d.error().within(m.limits.block) {
			failed = append(failed, e)
		}
	}
	if m.b != nil || len(failed) > 0 {
		m.result.Experts = each(distances, func(_ int, d distance) Measure { return d.error() })
	}
	m.failExperts(failed, distances, m.permutation(a.view, b.view, failed))
}

// failExperts reports the first few experts. Those that a permutation explains count as one.
func (m *moePair) failExperts(failed []int, distances []distance, permutation map[int]int) {
	explained := false
	failed = slices.DeleteFunc(failed, func(e int) bool {
		_, moved := permutation[e]
		repeated := moved && explained
		explained = explained || moved
		return repeated
	})
	for i, e := range failed {
		place := m.place
		if i == expertFindings && !m.broken {
			m.report.add(place.saying("%d more experts differ: %s", len(failed)-i, abridged(failed[i:])))
			break
		}
		place.Expert = &e
		if _, moved := permutation[e]; moved {
			place.Cause = describePermutation(permutation)
		}
		m.fail(place, distances[e], m.suspects(func(block *moeBlock) suspect { return expertSuspect(block, e) }))
	}
}

func (m *moePair) judgeRecording() {
	rows := m.record.input.rows()
	if rows == 0 {
		return
	}
	want := m.upload(m.record.output)
	distances := each(m.runs, func(_ int, r *moeRun) distance { return m.distance(want, r.output.RowRange(m.forced, rows)) })
	place := m.place
	place.Block = blockRecordedMoE
	m.judgeRecorded(place, &m.result.Blocks, distances, m.limits.recorded)

	a := m.runs[0]
	chosen := slices.Compact(slices.Sorted(slices.Values(a.choice[m.forced*a.Router.TopK : m.streamStart*a.Router.TopK])))
	warm, _ := slices.BinarySearch(chosen, a.Experts) // zero experts come last
	cold := a.Experts - warm
	if cold > 0 && m.b == nil {
		m.forward.Unexercised = append(m.forward.Unexercised, fmt.Sprintf("%s of layer %d that no recorded token chose", count(cold, "expert"), m.result.Layer))
	}
}

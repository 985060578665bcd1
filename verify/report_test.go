package verify_test

import (
	"bytes"
	"encoding/xml"
	"math"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify"
)

const hostileName = "<script>alert(1)</script>\x1b[2J\nOK: \"&\u202e\u009b"

// hostileReport has a tensor and a subject with a name that means something to a browser and a terminal, and a NaN.
func hostileReport(t *testing.T) *verify.Report {
	a := fixture(t, "hf/qwen3_moe")
	b := withLayer(withValues(a, func(v shard.Values) { v[hostileName] = v["model head"] }), 1, func(l *verify.Layer) {
		e := shares(l, 2)[0]
		e.Up = rewritten(e.Up, func(v []float32) { v[0] = float32(math.NaN()) })
	})
	b.Name = hostileName
	return run(t, a, b, verify.Options{})
}

func TestTextKeepsNamesOnTheirLine(t *testing.T) {
	got := text(t, hostileReport(t))
	if strings.Contains(got, "\x1b") || strings.Contains(got, "\nOK") || !strings.Contains(got, `\x1b[2J\nOK`) || !strings.Contains(got, "NaN (#2) !") {
		t.Errorf("got:\n%s", got)
	}
}

func TestHTMLIsSelfContainedAndKeepsNamesText(t *testing.T) {
	var out bytes.Buffer
	must.OK(t, hostileReport(t).WriteHTML(&out))
	page := out.String()
	for _, unwanted := range []string{"<script", "src=", "href=", "url(", "ZgotmplZ", "\u202e", "\u009b"} {
		if strings.Contains(page, unwanted) {
			t.Errorf("the page has %q", unwanted)
		}
	}
	for _, wanted := range []string{"&lt;script&gt;", "layer 1 expert 2: NaN", `<rect class="nan"`, "Error by depth"} {
		if !strings.Contains(page, wanted) {
			t.Errorf("the page lacks %q", wanted)
		}
	}
	if strings.Index(page, "Likely cause") > strings.Index(page, "Findings of the tensors check") {
		t.Error("the causes come after the list of tensors")
	}
	if cells := strings.Count(page, "<rect"); cells != 4*8 {
		t.Errorf("the map has %d cells, want one for each of 8 experts in 4 layers", cells)
	}
}

func TestJUnit(t *testing.T) {
	var out bytes.Buffer
	must.OK(t, hostileReport(t).WriteJUnit(&out))
	var parsed struct {
		Suite struct {
			Tests    int `xml:"tests,attr"`
			Failures int `xml:"failures,attr"`
			Cases    []struct {
				Name    string  `xml:"name,attr"`
				Failure *string `xml:"failure"`
			} `xml:"testcase"`
		} `xml:"testsuite"`
	}
	must.OK(t, xml.Unmarshal(out.Bytes(), &parsed))
	var failed []string
	for _, c := range parsed.Suite.Cases {
		if c.Failure != nil {
			failed = append(failed, c.Name)
		}
	}
	if got := strings.Join(failed, ","); got != "tensors,moe,logits,layer 1" || parsed.Suite.Tests != 7 || parsed.Suite.Failures != 4 ||
		strings.ContainsAny(out.String(), "\u202e\u009b") {
		t.Errorf("failed: %s, in:\n%s", got, &out)
	}
}

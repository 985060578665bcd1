package units

import "testing"

func TestParseBytes(t *testing.T) {
	for text, want := range map[string]int64{
		"5GB": 5e9, "512MiB": 512 << 20, "512mib": 512 << 20, " 1.5 g ": 15e8, "2Gi": 2 << 30, "1000": 1000, "7B": 7,
		"": 0, "0": 0, "-1GB": 0, "GB": 0, "5XB": 0, "5kmb": 0, "NaN": 0, "1e30": 0, "5iB": 0,
	} {
		if got, err := ParseBytes(text); got != want || (err != nil) != (want == 0) {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
}

func TestBytes(t *testing.T) {
	for n, want := range map[int64]string{0: "0 B", 999: "999 B", 999_999: "1.0 MB", 3_740_000_000: "3.7 GB"} {
		if got := Bytes(n); got != want {
			t.Errorf("%d: got %q, want %q", n, got, want)
		}
	}
}

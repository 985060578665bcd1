package hub

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/hfenv"
	"github.com/moeckpt/moeckpt/internal/store/web"
)

// transport is used without an http.Client, which would pass the token on to other ports and
// subdomains, and put signed URLs into its errors.
var transport = sync.OnceValue(func() *http.Transport {
	t := new(http.Transport)
	web.Tune(t)
	return t
})

// A client makes the requests for one path.
type client struct {
	path     string
	endpoint *url.URL
}

func newClient(path string) (*client, error) {
	if hfenv.IsSet("HF_HUB_OFFLINE") {
		return nil, fmt.Errorf("%s: HF_HUB_OFFLINE is set; unset it to read from the Hub", path)
	}
	endpoint, err := url.Parse(strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"))
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "https" && endpoint.Scheme != "http" {
		return nil, fmt.Errorf("%s: HF_ENDPOINT is no address; want https://HOST", path)
	}
	return &client{path, endpoint}, nil
}

// isHub reports whether an address may be given the token.
func (c *client) isHub(address *url.URL) bool {
	return address.Scheme == c.endpoint.Scheme && strings.EqualFold(address.Host, c.endpoint.Host)
}

func isRedirect(response *http.Response) bool { return response.StatusCode/100 == 3 }

// send makes a request, and follows the redirects that follow allows.
func (c *client) send(method string, address *url.URL, byteRange string, follow func(*url.URL) bool) (*http.Response, error) {
	const maxRedirects = 10
	for range maxRedirects {
		request := &http.Request{Method: method, URL: address, Header: http.Header{"User-Agent": {"moeckpt"}, "Accept-Encoding": {"identity"}}}
		if byteRange != "" {
			request.Header.Set("Range", byteRange)
		}
		if c.isHub(address) {
			if token := hfenv.Token(); token != "" {
				request.Header.Set("Authorization", "Bearer "+token)
			}
		}
		response, err := transport().RoundTrip(request)
		if err != nil {
			return nil, web.Again(fmt.Errorf("no answer from %s: %w", address.Host, err))
		}
		if address, _ = response.Location(); address == nil || !isRedirect(response) || !follow(address) {
			return response, nil
		}
		response.Body.Close()
	}
	return nil, web.Failure(c.path, "more than %d redirects; check HF_ENDPOINT", maxRedirects)
}

var nextPage = regexp.MustCompile(`<([^>]*)>[^,]*\brel="?next\b`)

// getJSON decodes an answer of the Hub's API, and returns the address of the next page, if any.
func (s *Store) getJSON(c *client, address string, into any) (next string, _ error) {
	const maxAnswer = 64 << 20
	target, err := url.Parse(address)
	if err != nil {
		return "", err
	}
	err = s.Retrier.Do(c.path, func() error {
		response, err := c.send(http.MethodGet, target, "", func(*url.URL) bool { return true })
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return c.refusal(response)
		}
		if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(into); err != nil {
			return web.Again(fmt.Errorf("the answer of %s is not that of a Hub: %w", c.endpoint.Host, err))
		}
		if match := nextPage.FindStringSubmatch(strings.Join(response.Header.Values("Link"), ",")); match != nil {
			page, err := response.Request.URL.Parse(match[1])
			if err != nil {
				return web.Again(errors.New("the link to the listing's next page is damaged"))
			}
			next = page.String()
		}
		return nil
	})
	return next, err
}

// rateLimitReset finds the seconds until the next window in the header RateLimit.
var rateLimitReset = regexp.MustCompile(`\bt=(\d{1,9})\b`)

// refusal says what an answer other than the one asked for means, and what to do about it.
func (c *client) refusal(response *http.Response) error {
	status, token := response.StatusCode, "set HF_TOKEN or run hf auth login"
	if hfenv.Token() != "" {
		token = "check that your token is valid and may read it"
	}
	switch code := response.Header.Get("X-Error-Code"); {
	case web.TransientStatus(status):
		after := web.RetryAfter(response.Header)
		if match := rateLimitReset.FindStringSubmatch(response.Header.Get("RateLimit")); match != nil && status == http.StatusTooManyRequests {
			seconds, _ := strconv.Atoi(match[1])
			after = max(after, time.Duration(seconds)*time.Second)
		}
		return &web.Transient{Err: fmt.Errorf("%s answered %d %s", response.Request.URL.Host, status, http.StatusText(status)), After: after}
	case code == "GatedRepo":
		return errkind.Errorf(fs.ErrPermission, "%w", web.Failure(c.path, "the repository is gated; ask for access on its page of the Hub, and %s", token))
	case code == "RevisionNotFound":
		return errkind.Errorf(fs.ErrNotExist, "%s: the repository has no such revision; after the @, name a branch, a tag or a commit", c.path)
	case code == "RepoNotFound" || code == "" && status == http.StatusUnauthorized:
		return errkind.Errorf(fs.ErrNotExist, "%w", web.Failure(c.path, "no such repository, or a private one; check its name, or %s", token))
	case status == http.StatusForbidden:
		return errkind.Errorf(fs.ErrPermission, "%w", web.Failure(c.path, "the Hub denies access; %s", token))
	}
	return web.Failure(c.path, "%s answered %d %s; check HF_ENDPOINT", response.Request.URL.Host, status, cmp.Or(response.Header.Get("X-Error-Message"), http.StatusText(status)))
}
